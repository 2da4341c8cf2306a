//! Puts a guest together, and boots it.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result};

use super::{
    cache::TOOLS,
    disk,
    kernel::Kernel,
    payload::{Payload, write_script},
    root,
};
use crate::{
    arch::Arch,
    setup::{self, Need},
    shell,
};

struct Machine {
    emulator: Need,
    options: &'static str,
    console: &'static str,
}

impl Machine {
    fn of(arch: Arch) -> Self {
        match arch {
            Arch::Amd64 => Self {
                emulator: Need::Programs(&[("qemu-system-x86_64", "qemu-system-x86")]),
                // With cx16, Linux 6.12 double-faults under QEMU 7.2.
                options: "-cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,-cx16",
                console: "ttyS0",
            },
            Arch::Arm64 => Self {
                emulator: Need::Programs(&[("qemu-system-aarch64", "qemu-system-arm")]),
                // The Raspberry Pi 4's processor.
                options: "-machine virt -cpu cortex-a72",
                console: "ttyAMA0",
            },
        }
    }
}

const OPTIONS: &str = "-accel tcg,tb-size=1024 -nodefaults -display none -serial stdio -device virtio-rng-pci";
/// Hardening and watchdogs only slow an emulated processor. On a busy machine, the timer's check fails by chance.
/// With random addresses, QEMU would translate each program anew whenever it starts.
const KERNEL_OPTIONS: &str = "quiet panic=-1 mitigations=off nowatchdog init_on_alloc=0 no_timer_check norandmaps";

/// A guest that can be booted any number of times, for as long as this value lives.
pub struct Guest {
    /// QEMU's command line, but for processors, memory and network cards. The console is its standard output.
    pub command: Vec<String>,
    _files: tempfile::TempDir,
}

impl Guest {
    /// `packages` are Debian's, beyond a shell and the usual network tools.
    pub fn new(arch: Arch, kernel: Kernel, packages: &[&str], payload: &Payload) -> Result<Self> {
        let machine = Machine::of(arch);
        setup::ensure(&[TOOLS, machine.emulator])?;
        let (kernel, root, files) = (kernel.files(arch)?, root::files(arch, packages)?, tempfile::tempdir()?);
        let [early, initramfs, payload_disk] =
            ["early", "initramfs", "payload.ext4"].map(|name| files.path().join(name));

        fs::create_dir(&early)?;
        write_script(&early.join("init"), include_str!("../../scripts/initramfs.sh"))?;
        for file in shell::entries(&kernel.join("boot-modules"))?.into_iter().chain([root.join("busybox")]) {
            fs::copy(&file, early.join(file.file_name().unwrap_or_default()))?;
        }
        disk::initramfs(&early, &initramfs)?;
        disk::ext4(payload.0.path(), &payload_disk)?;

        let mut command = vec![format!("qemu-system-{}", arch.gnu_name())];
        command.extend(OPTIONS.split(' ').chain(machine.options.split(' ')).map(String::from));
        command.extend(["-kernel".into(), kernel.join("vmlinuz").display().to_string()]);
        command.extend(["-initrd".into(), initramfs.display().to_string()]);
        command.extend(["-append".into(), format!("console={} {KERNEL_OPTIONS}", machine.console)]);
        for disk in [root.join("root.ext4"), kernel.join("modules.ext4"), payload_disk] {
            let file = disk.display().to_string().replace(',', ",,");
            command.extend(["-drive".into(), format!("file={file},format=raw,if=virtio,snapshot=on")]);
        }
        Ok(Self { command, _files: files })
    }

    /// Shows the console until the guest stops, and tells whether it had this line.
    pub fn prints(&self, wanted: &str) -> Result<bool> {
        let mut qemu = shell::command("timeout");
        qemu.args(["--foreground", "2h"]).args(&self.command).args(["-smp", "2", "-m", "3G", "-no-reboot"]);
        // Two NICs on a hub of their own, for the scenarios that need a real driver.
        for nic in 0..2 {
            qemu.args(["-netdev", &format!("hubport,id=nic{nic},hubid=0")]);
            qemu.args(["-device", &format!("virtio-net-pci,netdev=nic{nic},romfile=")]);
        }
        let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
        let mut seen = false;
        for line in BufReader::new(qemu.stdout.take().context("QEMU's output")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            seen |= line == wanted;
            println!("{line}");
        }
        qemu.wait()?;
        Ok(seen)
    }
}
