//! Builds the agent. Its build script compiles and embeds the bytecode.

use std::{env, fs, path::PathBuf};

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::{
    setup::{self, Need},
    shell::{self, Run},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    #[value(alias = "x86_64", alias = "x86-64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub fn host() -> Result<Self> {
        match env::consts::ARCH {
            "x86_64" => Ok(Self::Amd64),
            "aarch64" => Ok(Self::Arm64),
            other => bail!("shunt is packaged for x86-64 and arm64, and this machine is {other}"),
        }
    }

    /// As Go, Debian and image registries spell it.
    pub fn go_name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As GCC, QEMU and Rust spell it.
    pub fn gnu_name(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    fn cross_compiler(self) -> Need {
        Need::Programs(match self {
            Self::Amd64 => &[
                ("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu"),
                ("/usr/x86_64-linux-gnu/lib/libc.a", "libc6-dev-amd64-cross"),
            ],
            Self::Arm64 => &[
                ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
                ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
            ],
        })
    }
}

/// Returns the path of the binary.
pub fn agent(release: bool) -> Result<PathBuf> {
    setup::ensure(&[Need::BpfToolchain])?;
    shell::step("Building shunt");
    shell::cargo().args(["build", "--locked", "--package", "shunt"]).args(release.then_some("--release")).run()?;
    Ok(shell::target_dir().join(if release { "release" } else { "debug" }).join("shunt"))
}

/// A release binary that needs no shared library, as archives and images ship it.
pub fn static_agent(arch: Arch) -> Result<PathBuf> {
    setup::ensure(&[Need::BpfToolchain])?;
    let mut cargo = shell::cargo();
    cargo.args(["rustc", "--locked", "--release", "--package", "shunt", "--bin", "shunt"]);
    let mut built = shell::target_dir();
    if arch != Arch::host()? {
        setup::ensure(&[arch.cross_compiler()])?;
        let triple = format!("{}-unknown-linux-gnu", arch.gnu_name());
        let linker = format!("target.{triple}.linker='{}-linux-gnu-gcc'", arch.gnu_name());
        cargo.args(["--target", &triple, "--config", &linker]);
        if !setup::try_add_target(&triple)? {
            eprintln!("rustup cannot install it; the standard library will be built from source");
            cargo.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std=std,panic_abort");
        }
        built.push(triple);
    }
    shell::step(format!("Building a static shunt for {}", arch.go_name()));
    // Only the last step differs from an ordinary release build, so the two share everything else.
    cargo.args(["--", "-Ctarget-feature=+crt-static"]).run()?;

    // Cargo's own path would be overwritten by the next ordinary build.
    let kept = shell::target_dir().join("static").join(arch.go_name());
    shell::remove_dir(&kept)?;
    fs::create_dir_all(&kept)?;
    fs::copy(built.join("release/shunt"), kept.join("shunt"))?;
    Ok(kept.join("shunt"))
}
