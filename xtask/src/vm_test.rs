//! Runs end-to-end scenarios in a guest, for other kernels and for drivers that this machine may lack.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use crate::{
    arch::Arch,
    guest::{Guest, Kernel, Payload},
    lab, released, shell,
};

#[derive(Args, Default)]
pub struct Options {
    /// The version of Linux
    #[arg(long, value_enum, default_value_t)]
    pub kernel: Kernel,
    /// [default: this machine's]
    #[arg(long)]
    pub arch: Option<Arch>,
    /// Run every scenario that is meant for a guest, in place of the usual few
    #[arg(long)]
    pub all: bool,
    /// In place of `SHUNT_BIN` or a fresh build.
    #[arg(skip)]
    pub agent: Option<PathBuf>,
    /// Run each scenario this many times, to look for a rare failure
    #[arg(long, value_name = "TIMES")]
    pub repeat: Option<u32>,
    /// Run the scenarios whose names contain one of these
    pub filters: Vec<String>,
}

/// What the scenarios run.
const PACKAGES: [&str; 5] = ["bpftool", "ethtool", "ipvsadm", "openvswitch-switch", "wireguard-tools"];

pub fn run(options: Options) -> Result<()> {
    let (kernel, arch) = (options.kernel, options.arch.map_or_else(Arch::host, Ok)?);
    let payload = Payload::new(include_str!("../scripts/vm-test.sh"))?;
    // On the oldest kernel no agent sees BTF. If only a release did, it alone would see the hooks that the openvswitch
    // module gives every pod there, and pods would change ways with the upgrade.
    let add_agent = |name: &str, file: &Path| {
        if kernel != Kernel::Linux6_1 {
            return payload.copy(name, file);
        }
        payload.copy(&format!("{name}-itself"), file)?;
        payload.script(name, include_str!("../scripts/shunt-without-btf.sh"))
    };
    add_agent("shunt", &options.agent.clone().map_or_else(|| lab::static_agent(arch), Ok)?)?;
    payload.copy("e2e", &lab::static_executable(arch, lab::PACKAGE, "--test", "e2e")?)?;
    if arch == Arch::host()? {
        for version in released::versions() {
            add_agent(&format!("{version}/shunt"), &released::agents()?.join(version).join("shunt"))?;
        }
    }
    payload.write("filters", options.filters.iter().map(|filter| format!("{filter}\n")).collect::<String>())?;
    let list = if options.all { "all" } else { "1" };
    let times = options.repeat.unwrap_or(1);
    let environment = format!("SHUNT_BIN=/payload/shunt SHUNT_RELEASES=/payload LAB_VM={list} LAB_REPEAT={times}");
    payload.write("environment", format!("export {environment}\n"))?;

    let guest = Guest::new(arch, kernel, &PACKAGES, &payload)?;
    shell::step(format!("Booting Linux {kernel} for {}", arch.go_name()));
    ensure!(guest.prints("The scenarios passed")?, "the scenarios did not pass on Linux {kernel}");
    Ok(())
}
