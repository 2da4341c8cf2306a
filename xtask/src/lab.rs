//! Tasks that run in the lab of `tests/`: the demo and the soak.

use std::{
    env,
    path::PathBuf,
    process::Command,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::Value;

use crate::{
    build,
    setup::{self, Need},
    shell::{self, Run},
};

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
    let demo = executable("--bin", "demo")?;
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

/// Builds the end-to-end tests, and returns their executable.
pub fn scenarios() -> Result<PathBuf> {
    executable("--test", "e2e")
}

fn executable(kind: &str, name: &str) -> Result<PathBuf> {
    shell::step("Building the lab");
    built(shell::cargo().args(["build", kind, name, "--package", "shunt-lab"]), name)
}

/// Runs a cargo command that builds the target `name`, and returns its executable.
pub fn built(cargo: &mut Command, name: &str) -> Result<PathBuf> {
    cargo.args(["--locked", "--message-format=json-render-diagnostics"]);
    let messages = cargo.stderr(std::process::Stdio::inherit()).read()?;
    let mut artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let built = artifacts.find(|artifact| artifact["target"]["name"] == name);
    built.and_then(|artifact| artifact["executable"].as_str().map(PathBuf::from)).context("cargo built no executable")
}
