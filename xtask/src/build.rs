//! Builds the agent. Its build script compiles and embeds the bytecode.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    arch::Arch,
    setup::{self, Need},
    shell::{self, Run},
};

fn cross_compiler(arch: Arch) -> Need {
    Need::Programs(match arch {
        Arch::Amd64 => &[
            ("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu"),
            ("/usr/x86_64-linux-gnu/lib/libc.a", "libc6-dev-amd64-cross"),
        ],
        Arch::Arm64 => &[
            ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
            ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
        ],
    })
}

/// Returns the path of the binary.
pub fn agent(release: bool) -> Result<PathBuf> {
    setup::ensure(&[Need::BpfToolchain])?;
    shell::step("Building shunt");
    shell::cargo().args(["build", "--locked", "--package", "shunt"]).args(release.then_some("--release")).run()?;
    Ok(shell::target_dir().join(if release { "release" } else { "debug" }).join("shunt"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    /// As archives and images ship it. Each build takes minutes.
    Release,
    Quick,
}

/// A binary that needs no shared library.
pub fn static_agent(arch: Arch, profile: Profile) -> Result<PathBuf> {
    setup::ensure(&[Need::BpfToolchain])?;
    let profile = if profile == Profile::Release { "release" } else { "quick" };
    let mut cargo = static_cargo(arch, &["--profile", profile, "--package", "shunt", "--bin", "shunt"])?;
    shell::step(format!("Building a static shunt for {}", arch.go_name()));
    let built = executable(&mut cargo, "shunt")?;

    // Cargo's own path would be overwritten by the next ordinary build.
    let kept = shell::target_dir().join("static").join(profile).join(arch.go_name());
    shell::remove_dir(&kept)?;
    fs::create_dir_all(&kept)?;
    fs::copy(built, kept.join("shunt"))?;
    Ok(kept.join("shunt"))
}

/// The options that [`executable`] needs.
pub const REPORT: [&str; 2] = ["--locked", "--message-format=json-render-diagnostics"];

/// A cargo command that links one target statically.
pub fn static_cargo(arch: Arch, target: &[&str]) -> Result<Command> {
    let mut cargo = shell::cargo();
    cargo.arg("rustc").args(REPORT).args(target);
    if arch != Arch::host()? {
        setup::ensure(&[cross_compiler(arch)])?;
        let triple = format!("{}-unknown-linux-gnu", arch.gnu_name());
        let linker = format!("target.{triple}.linker='{}-linux-gnu-gcc'", arch.gnu_name());
        cargo.args(["--target", &triple, "--config", &linker]);
        if !setup::try_add_target(&triple)? {
            eprintln!("rustup cannot install it; the standard library will be built from source");
            cargo.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std=std,panic_abort");
        }
    }
    // Only the last step differs from an ordinary build, so the two share everything else.
    cargo.args(["--", "-Ctarget-feature=+crt-static"]);
    Ok(cargo)
}

/// Runs a cargo command that has the [`REPORT`] options and builds the target `name`, and returns its executable.
pub fn executable(cargo: &mut Command, name: &str) -> Result<PathBuf> {
    let messages = cargo.stderr(Stdio::inherit()).read()?;
    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut named = artifacts.filter(|artifact| artifact["target"]["name"] == name);
    named.find_map(|artifact| artifact["executable"].as_str().map(PathBuf::from)).context("cargo built no executable")
}
