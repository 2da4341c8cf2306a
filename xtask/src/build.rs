//! Builds the agent. Its build script compiles and embeds the bytecode.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    setup::{self, Need},
    shell::{self, Run},
};

/// Returns the path of the binary.
pub fn agent(release: bool) -> Result<PathBuf> {
    setup::ensure(&[Need::BpfToolchain])?;
    shell::step("Building shunt");
    shell::cargo().args(["build", "--locked", "--package", "shunt"]).args(release.then_some("--release")).run()?;
    Ok(shell::target_dir().join(if release { "release" } else { "debug" }).join("shunt"))
}
