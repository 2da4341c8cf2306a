//! The last release's agent, built from the repository's history, for the tests of an upgrade.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    arch::Arch,
    build,
    setup::{self, Need},
    shell::{self, Run},
};

/// It stores layout 1.
const COMMIT: &str = "0cb6c139c1ab726a294d2b56f378f284bb46c529";

/// A static binary, so that a guest can run it too. It is built once.
pub fn agent() -> Result<PathBuf> {
    let folder = shell::cache_dir().join("releases").join(COMMIT);
    let (binary, source) = (folder.join("shunt"), folder.join("source"));
    if binary.is_file() {
        return Ok(binary);
    }
    setup::ensure(&[Need::BpfToolchain])?;
    shell::step("Building the last release, to upgrade from it");
    shell::remove_dir(&source)?;
    fs::create_dir_all(&source)?;
    let archive = folder.join("source.tar");
    let exported = shell::command("git").args(["archive", COMMIT, "--output"]).arg(&archive).run();
    exported.context("this checkout lacks the last release's commit: run `git fetch --unshallow`")?;
    shell::command("tar").arg("-xf").arg(&archive).current_dir(&source).run()?;

    let mut cargo = build::static_cargo(Arch::host()?, &["--package", "shunt", "--bin", "shunt"])?;
    cargo.current_dir(&source).env("CARGO_TARGET_DIR", source.join("target")).env("CARGO_PROFILE_DEV_DEBUG", "false");
    fs::rename(build::executable(&mut cargo, "shunt")?, &binary)?;
    fs::remove_file(archive)?;
    shell::remove_dir(&source)?;
    Ok(binary)
}
