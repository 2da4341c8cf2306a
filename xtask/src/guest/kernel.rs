//! Debian's kernels. The cloud flavour would be smaller, but lacks drivers that the tests use.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::{cache::cached, debian::Apt, disk};
use crate::{
    arch::Arch,
    shell::{self, Run},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    /// The oldest supported, where programs are attached to clsact
    #[default]
    #[value(name = "6.1")]
    Linux6_1,
    /// Has TCX
    #[value(name = "6.12")]
    Linux6_12,
    /// Linux 6.12 without BTF, as Raspberry Pi OS has it. The first run builds it, for this machine's architecture
    #[value(name = "no-btf")]
    WithoutBtf,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// In each of these folders of modules, only the named folders stay. The rest is for hardware and file systems.
const KEPT_FOLDERS: [(&str, &[&str]); 4] = [
    ("", &["arch", "crypto", "drivers", "fs", "lib", "net"]),
    ("drivers", &["block", "char", "net", "virtio"]),
    ("drivers/net", &["bonding", "ipvlan", "vxlan", "wireguard"]),
    ("fs", &["ext4", "jbd2", "overlayfs"]),
];

/// What it takes to mount the disks.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4"];

impl Kernel {
    /// A folder with `vmlinuz`, `modules.ext4`, and `boot-modules`, whose names sort in the order of loading.
    pub(super) fn files(self, arch: Arch) -> Result<PathBuf> {
        let package = match self {
            Self::Linux6_1 => format!("linux-image-{}", arch.go_name()),
            Self::Linux6_12 => format!("linux-image-6.12-{}", arch.go_name()),
            Self::WithoutBtf => return super::own_kernel::files(arch),
        };
        let recipe = format!("{KEPT_FOLDERS:?} {BOOT_MODULES:?}");
        cached(&format!("linux-{self}-{}", arch.go_name()), &recipe, |scratch, made| {
            let root = scratch.join("root");
            super::root::merge_usr(&root)?;
            Apt::new(scratch, arch)?.unpack_target_of(&package, &root)?;
            let modules = shell::entries(&root.join("lib/modules"))?.pop().context("the kernel has no modules")?;
            let release = modules.file_name().unwrap_or_default().to_string_lossy();
            fs::copy(root.join(format!("boot/vmlinuz-{release}")), made.join("vmlinuz"))?;

            prune(&modules.join("kernel"))?;
            // An emulated processor is slow to decompress them.
            shell::command("find").arg(&modules).args(["-name", "*.ko.xz", "-exec", "unxz", "{}", "+"]).run()?;
            shell::command("depmod").arg("--basedir").arg(&root).arg(&*release).read()?;
            copy_boot_modules(&root, &release, &made.join("boot-modules"))?;
            disk::ext4(&root.join("usr/lib/modules"), &made.join("modules.ext4"))
        })
    }
}

fn prune(modules: &Path) -> Result<()> {
    for (parent, kept) in KEPT_FOLDERS {
        for path in shell::entries(&modules.join(parent))? {
            if path.is_dir() && !kept.iter().any(|name| path.ends_with(name)) {
                shell::remove_dir(&path)?;
            }
        }
    }
    Ok(())
}

fn copy_boot_modules(root: &Path, release: &str, to: &Path) -> Result<()> {
    let mut ask = shell::command("modprobe");
    ask.args(["--show-depends", "--config=/dev/null", "--set-version", release, "--dirname"]).arg(root);
    let steps = ask.arg("--all").args(BOOT_MODULES).read()?;
    let mut modules = Vec::new();
    for module in steps.lines().filter_map(|step| Some(step.strip_prefix("insmod ")?.trim())) {
        // A driver for one kind of processor does not load on another.
        if !modules.contains(&module) && !module.contains("/kernel/arch/") {
            modules.push(module);
        }
    }
    fs::create_dir(to)?;
    for (place, module) in modules.iter().enumerate() {
        fs::copy(module, to.join(format!("{place:02}.ko")))?;
    }
    Ok(())
}
