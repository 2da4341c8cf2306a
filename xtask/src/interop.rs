//! Runs shunt beside real CNIs and firewalls, and compares it with kube-proxy there.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use crate::{
    arch::Arch,
    build, guest, lab,
    setup::{self, Need},
    shell::{self, Run},
};

#[derive(Args, Default)]
pub struct Options {
    /// Run the scenarios whose names contain one of these
    filters: Vec<String>,
}

/// The neighbours that Debian has, and what they and the others run.
const PACKAGES: [&str; 9] = ["coreutils", "dbus", "fail2ban", "firewalld", "grep", "ipset", "procps", "sed", "ufw"];

/// Each program's name, and its Go package.
const GO_PROGRAMS: [(&str, &str); 2] = [
    ("flannel", "github.com/flannel-io/flannel@v0.27.4"),
    ("kube-router", "github.com/cloudnativelabs/kube-router/v2/cmd/kube-router@v2.1.0"),
];

pub fn run(options: Options) -> Result<()> {
    setup::ensure(&[Need::NETWORK, Need::TEST_TOOLS, Need::ControlPlane])?;
    let (agent, root) = (lab::agent(|| build::agent(false))?, root()?);
    let scenarios = lab::executable(lab::PACKAGE, "--test", "interop")?;
    shell::step("Running shunt and kube-proxy beside each neighbour");
    shell::root_command(scenarios).env("SHUNT_BIN", agent).env("LAB_NEIGHBOURS", root).args(options.filters).run()
}

/// A file system that has every neighbour. Nothing is installed on this machine.
fn root() -> Result<PathBuf> {
    let programs = GO_PROGRAMS.iter().map(|(name, package)| go_program(name, package)).collect::<Result<Vec<_>>>()?;
    let recipe = format!("{PACKAGES:?} {GO_PROGRAMS:?}");
    let folder = guest::cached("neighbours", &recipe, |scratch, made| {
        let root = guest::unpack_root(scratch, Arch::host()?, &PACKAGES)?;
        for (program, (name, _)) in programs.iter().zip(GO_PROGRAMS) {
            fs::copy(program, root.join("usr/bin").join(name))?;
        }
        Ok(fs::rename(root, made.join("root"))?)
    })?;
    Ok(folder.join("root"))
}

/// Linked statically, since the root's libraries need not be this machine's.
fn go_program(name: &str, package: &str) -> Result<PathBuf> {
    let version = package.rsplit('@').next().unwrap_or_default();
    let folder = shell::cache_dir().join("go").join(format!("{name}-{version}"));
    if !folder.join(name).is_file() {
        ensure!(shell::which("go").is_some(), "Go is missing, and builds {name}: install version 1.24 or later");
        shell::step(format!("Building {package}"));
        let mut go = shell::command("go");
        go.args(["install", "-tags=netgo,osusergo", "-ldflags=-s -linkmode=external -extldflags=-static", package]);
        go.env("GOBIN", &folder).env("CGO_ENABLED", "1").run()?;
    }
    Ok(folder.join(name))
}
