//! Runs end-to-end scenarios on the oldest supported kernel, Debian 12's 6.1, under QEMU's software emulation.
//!
//! The machine has no disk and no network card: all it needs is in its initramfs.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::{
    build::{self, Arch},
    lab,
    setup::{self, Need},
    shell::{self, Run},
};

#[derive(Args, Default)]
pub struct Options {
    /// Run the scenarios whose names contain one of these, in place of the usual few
    filters: Vec<String>,
}

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const TOOLS: Need = Need::Programs(&[
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("busybox", "busybox-static"),
    ("cpio", "cpio"),
    ("bpftool", "bpftool"),
    (KEYRING, "debian-archive-keyring"),
]);

/// What the lab runs. BusyBox gives the rest.
const PROGRAMS: [&str; 6] = ["ip", "tc", "bridge", "nft", "ethtool", "bpftool"];
/// Below the kernel's module folder. The kernel loads what it needs of them.
const MODULES: [&str; 7] = [
    "net",
    "lib",
    "crypto",
    "drivers/net/veth.ko",
    "drivers/net/vxlan",
    "drivers/net/tun.ko",
    "drivers/net/macvlan.ko",
];

const PASSED: &str = "The scenarios passed";

/// The first process. `FILTERS` is replaced.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/usr/sbin:/bin SHUNT_BIN=/usr/sbin/shunt-without-btf LAB_VM=1
mount -t proc proc /proc
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
modprobe -a crc32c_generic br_netfilter
echo "Linux $(uname -r)"
/usr/sbin/e2e FILTERS && echo PASSED
reboot -f
"#;

/// Each of the lab's processes has a /sys of its own, so the BTF is hidden anew for each agent.
const WITHOUT_BTF: &str = r#"#!/bin/sh -e
mount -t tmpfs none /sys/kernel/btf
exec /usr/sbin/shunt "$@"
"#;

pub fn run(options: Options) -> Result<()> {
    ensure!(Arch::host()? == Arch::Amd64, "the VM runs this machine's programs, so this must be an x86-64 machine");
    setup::ensure(&[Need::NETWORK, TOOLS])?;
    let kernel = kernel()?;
    let (agent, scenarios) = (lab::agent(|| build::static_agent(Arch::Amd64))?, lab::scenarios()?);

    let scratch = tempfile::tempdir()?;
    let (root, initramfs) = (scratch.path().join("root"), scratch.path().join("initramfs"));
    furnish(&root, &kernel, &options.filters)?;
    install(&root, &agent, "usr/sbin/shunt")?;
    install(&root, &scenarios, "usr/sbin/e2e")?;
    let mut pack = shell::command("sh");
    pack.args(["-c", "find . | cpio --create --format=newc --owner=0:0 --quiet"]);
    pack.current_dir(&root).stdout(File::create(&initramfs)?).run()?;

    boot(&only_entry(&kernel.join("boot"), "vmlinuz-")?, &initramfs)
}

/// The unpacked kernel package. apt fetches and verifies it with lists of its own, so the machine need not be Debian 12.
fn kernel() -> Result<PathBuf> {
    let unpacked = shell::cache_dir().join("linux-6.1");
    if unpacked.exists() {
        return Ok(unpacked);
    }
    shell::step(format!("Downloading Debian 12's kernel to {}", unpacked.display()));
    fs::create_dir_all(shell::cache_dir())?;
    let scratch = tempfile::tempdir_in(shell::cache_dir())?;
    let folder = scratch.path();
    fs::create_dir_all(folder.join("lists/partial"))?;
    fs::write(
        folder.join("sources.list"),
        format!("deb [signed-by={KEYRING}] http://deb.debian.org/debian bookworm main"),
    )?;
    let apt = |program: &str| {
        let mut apt = shell::command(program);
        let places = [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("Cache", ""),
        ];
        apt.args(places.map(|(key, path)| format!("-oDir::{key}={}", folder.join(path).display())));
        apt.current_dir(folder).args(["-oDir::State::status=/dev/null", "-oAcquire::Languages=none"]);
        apt
    };
    apt("apt-get").arg("update").read()?;
    let dependencies = apt("apt-cache").args(["depends", "linux-image-cloud-amd64"]).read()?;
    let package = dependencies.split_whitespace().find(|word| word.starts_with("linux-image-6.1."));
    apt("apt-get").args(["download", package.context("Debian lists no 6.1 kernel")?]).read()?;

    let files = folder.join("files");
    shell::command("dpkg-deb").arg("--extract").arg(only_entry(folder, "linux-image-")?).arg(&files).run()?;
    fs::rename(files, &unpacked)?;
    Ok(unpacked)
}

fn only_entry(folder: &Path, prefix: &str) -> Result<PathBuf> {
    let entry = fs::read_dir(folder)?.flatten().find(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(entry.with_context(|| format!("no {prefix}* in {}", folder.display()))?.path())
}

/// Writes all of the root file system but the agent and the scenarios.
fn furnish(root: &Path, kernel: &Path, filters: &[String]) -> Result<()> {
    for folder in ["bin", "dev", "proc", "run", "sys", "tmp", "var", "usr/sbin"] {
        fs::create_dir_all(root.join(folder))?;
    }
    symlink("bin", root.join("sbin"))?;
    symlink("../run", root.join("var/run"))?;
    let find = |program: &str| shell::which(program).with_context(|| format!("{program} is not installed"));
    install(root, &find("busybox")?, "bin/busybox")?;
    for program in PROGRAMS {
        install(root, &find(program)?, &format!("usr/sbin/{program}"))?;
    }
    // BusyBox's shell would prefer its own lesser `ip` and `tc`.
    install(root, &find("dash")?, "bin/sh")?;

    let quoted: Vec<_> = filters.iter().map(|filter| format!("'{}'", filter.replace('\'', ""))).collect();
    let init = INIT.replace("PASSED", PASSED).replace("FILTERS", &quoted.join(" "));
    for (path, script) in [("init", &*init), ("usr/sbin/shunt-without-btf", WITHOUT_BTF)] {
        fs::write(root.join(path), script)?;
        fs::set_permissions(root.join(path), fs::Permissions::from_mode(0o755))?;
    }

    let modules = only_entry(&kernel.join("lib/modules"), "6.1.")?;
    let mut copy = shell::command("cp");
    copy.current_dir(kernel).args(["--recursive", "--parents"]);
    let wanted = MODULES.iter().map(|path| format!("kernel/{path}")).chain(["modules.builtin".into()]);
    copy.args(wanted.map(|path| modules.strip_prefix(kernel).unwrap_or(&modules).join(path))).arg(root).run()?;
    let release = modules.file_name().context("a module folder")?;
    shell::command("busybox").args(["depmod", "-b"]).arg(root).arg(release).run()
}

/// Copies a program to `place`, and its shared libraries to where they are on this machine.
fn install(root: &Path, program: &Path, place: &str) -> Result<()> {
    fs::copy(program, root.join(place)).with_context(|| format!("cannot copy {}", program.display()))?;
    // ldd fails for a static program, which needs none.
    let libraries = shell::command("ldd").arg(program).read().unwrap_or_default();
    for library in libraries.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
        let copy = root.join(library);
        fs::create_dir_all(copy.parent().unwrap_or(root))?;
        fs::copy(Path::new("/").join(library), copy)?;
    }
    Ok(())
}

fn boot(kernel: &Path, initramfs: &Path) -> Result<()> {
    shell::step("Booting the VM, with the kernel's BTF hidden from the agent");
    let mut qemu = shell::command("timeout");
    qemu.args(["--foreground", "1h", "qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "3G", "-no-reboot"]);
    qemu.args([
        "-nodefaults",
        "-display",
        "none",
        "-serial",
        "stdio",
        "-append",
        "console=ttyS0 quiet panic=-1 mitigations=off",
    ]);
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut qemu = qemu.spawn().context("cannot start QEMU")?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU's output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == PASSED;
        println!("{line}");
    }
    qemu.wait()?;
    ensure!(passed, "the scenarios did not pass on Linux 6.1");
    Ok(())
}
