//! Tasks that run in the lab of `tests/`: the demo and the soak.

use std::{
    env,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use clap::Args;

use crate::{
    arch::Arch,
    build,
    setup::{self, Need},
    shell::{self, Run},
};

pub const PACKAGE: &str = "shunt-lab";

#[derive(Args)]
pub struct Demo {
    /// Open a shell on one of the nodes at the end
    #[arg(long)]
    shell: bool,
}

#[derive(Args)]
pub struct Soak {
    /// How long to run on each of the two networks, such as 90s or 2h
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Repeat the faults of an earlier run [default: a new seed]
    #[arg(long)]
    seed: Option<u64>,
}

pub fn demo(options: Demo) -> Result<()> {
    setup::ensure(&[Need::NETWORK])?;
    let agent = agent(|| build::agent(false))?;
    let demo = executable(PACKAGE, "--bin", "demo")?;
    shell::root_command(demo).env("SHUNT_BIN", agent).args(options.shell.then_some("--shell")).run()
}

pub fn soak(options: Soak) -> Result<()> {
    setup::ensure(&[Need::NETWORK, Need::TEST_TOOLS, Need::ControlPlane])?;
    let (agent, scenarios) = (agent(|| build::agent(true))?, scenarios()?);
    let seed = options.seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    shell::step(format!(
        "Soaking each network for {} with --seed {seed}",
        humantime::format_duration(options.duration)
    ));
    let mut soak = shell::root_command(scenarios);
    soak.env("SHUNT_BIN", agent).env("LAB_SEED", seed.to_string());
    soak.env("LAB_SOAK_SECONDS", options.duration.as_secs().to_string()).arg("faults::").run()
}

/// The agent that `$SHUNT_BIN` names, or else a fresh build.
pub fn agent(build: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    env::var_os("SHUNT_BIN").map_or_else(build, |given| Ok(std::path::absolute(given)?))
}

/// The same, for a static binary.
pub fn static_agent(arch: Arch) -> Result<PathBuf> {
    agent(|| build::static_agent(arch, build::Profile::Quick))
}

/// Builds the end-to-end tests, and returns their executable.
fn scenarios() -> Result<PathBuf> {
    executable(PACKAGE, "--test", "e2e")
}

pub fn executable(package: &str, kind: &str, name: &str) -> Result<PathBuf> {
    shell::step("Building the lab");
    build::executable(shell::cargo().args(["build", kind, name, "--package", package]).args(build::REPORT), name)
}

/// The same for a guest, whose libraries are not this machine's.
pub fn static_executable(arch: Arch, package: &str, kind: &str, name: &str) -> Result<PathBuf> {
    let mut cargo = build::static_cargo(arch, &[kind, name, "--package", package])?;
    shell::step(format!("Building the lab for a guest on {}", arch.go_name()));
    build::executable(cargo.arg("-Cstrip=symbols"), name)
}
