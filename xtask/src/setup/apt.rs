//! System packages.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run};

/// Installs the package of each program, or file, that is missing.
pub fn ensure<'a>(wanted: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<()> {
    let missing: Vec<_> = wanted.into_iter().filter(|(program, _)| !is_present(program)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    install(missing.iter().map(|(_, package)| *package))?;
    for (program, package) in missing {
        ensure!(is_present(program), "{program} is still missing after installing {package}");
    }
    Ok(())
}

pub fn install<'a>(packages: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let packages = Vec::from_iter(packages.into_iter().collect::<BTreeSet<_>>());
    let names = packages.join(" ");
    ensure!(
        shell::which("apt-get").is_some(),
        "this system has no apt-get. Install its counterparts of these Debian packages, and run this again: {names}"
    );
    ensure!(shell::is_root() || shell::which("sudo").is_some(), "sudo is missing. As root: apt-get install {names}");
    shell::step(format!("Installing with apt-get: {names}"));
    // One unreachable source fails the update, although the others may have all that is needed.
    if let Err(error) = apt_get().arg("update").run() {
        eprintln!("warning: {error}");
    }
    let installed = apt_get().args(["install", "--yes", "--no-install-recommends"]).args(packages).run();
    installed.with_context(|| format!("cannot install {names}"))
}

fn apt_get() -> std::process::Command {
    let mut command = shell::root_command("env");
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
    command.args(["-o", "DPkg::Lock::Timeout=300", "-o", "DPkg::Use-Pty=0"]);
    command
}

fn is_present(program: &str) -> bool {
    if program.starts_with('/') { Path::new(program).exists() } else { shell::which(program).is_some() }
}
