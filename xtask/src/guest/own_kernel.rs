//! A kernel without BTF. Debian ships none, so this builds one from Debian's source, with only what the lab needs.

use std::{fs, path::PathBuf, thread};

use anyhow::{Result, ensure};

use super::{cache::cached, debian::Apt, disk};
use crate::{
    arch::Arch,
    setup::{self, Need},
    shell::{self, Run},
};

const SOURCE: &str = "linux-source-6.12";
const TOOLS: Need =
    Need::Programs(&[("flex", "flex"), ("bison", "bison"), ("bc", "bc"), ("/usr/include/gelf.h", "libelf-dev")]);

const ENABLED: &str = "64BIT SMP PRINTK TTY SERIAL_8250 SERIAL_8250_CONSOLE KERNEL_GZIP BLK_DEV_INITRD BINFMT_ELF \
    BINFMT_SCRIPT ACPI PCI VIRTIO_MENU VIRTIO_PCI BLOCK BLK_DEV VIRTIO_BLK EXT4_FS PROC_FS PROC_SYSCTL SYSFS DEVTMPFS \
    SHMEM TMPFS MULTIUSER FUTEX EPOLL EVENTFD SIGNALFD TIMERFD POSIX_TIMERS HIGH_RES_TIMERS FILE_LOCKING INOTIFY_USER \
    ADVISE_SYSCALLS NAMESPACES NET_NS PID_NS UTS_NS CGROUPS CGROUP_BPF BPF_SYSCALL BPF_JIT \
    NET UNIX PACKET INET IPV6 IP_ADVANCED_ROUTER IP_MULTIPLE_TABLES IPV6_MULTIPLE_TABLES NETDEVICES NET_CORE VETH \
    VXLAN TUN VIRTIO_NET BRIDGE BRIDGE_NETFILTER NET_SCHED NET_SCH_INGRESS NET_CLS_ACT NET_CLS_BPF NETFILTER \
    NETFILTER_ADVANCED NF_CONNTRACK NF_CONNTRACK_ZONES NF_CT_NETLINK NF_NAT NF_TABLES NF_TABLES_INET NFT_CT NFT_NAT \
    NFT_MASQ NFT_NUMGEN NFT_REJECT";
const DISABLED: &str = "KERNEL_XZ VT WIRELESS WLAN ETHERNET IPV6_SIT INPUT SLUB_TINY";

/// As [`super::Kernel::files`]. It has no modules.
pub fn files(arch: Arch) -> Result<PathBuf> {
    ensure!(arch == Arch::Amd64 && Arch::host()? == arch, "the kernel without BTF is built only on and for amd64");
    cached("linux-no-btf", &format!("{SOURCE} {ENABLED} {DISABLED}"), |scratch, made| {
        setup::ensure(&[TOOLS])?;
        Apt::new(scratch, arch)?.unpack_only(SOURCE, scratch)?;
        shell::command("tar").args(["-xf", &format!("usr/src/{SOURCE}.tar.xz")]).current_dir(scratch).run()?;
        let (source, jobs) = (scratch.join(SOURCE), format!("-j{}", thread::available_parallelism()?));
        let make = |target| shell::command("make").args(["-s", &jobs, target]).current_dir(&source).read();
        make("tinyconfig")?;
        for (switch, options) in [("--enable", ENABLED), ("--disable", DISABLED)] {
            let words = options.split_whitespace().flat_map(|option| [switch, option]);
            shell::command(source.join("scripts/config")).args(words).current_dir(&source).run()?;
        }
        make("olddefconfig")?;
        make("bzImage")?;
        fs::copy(source.join("arch/x86/boot/bzImage"), made.join("vmlinuz"))?;
        fs::create_dir(made.join("boot-modules"))?;
        disk::ext4(&made.join("boot-modules"), &made.join("modules.ext4"))
    })
}
