//! Every check that runs no test.

use anyhow::Result;

use crate::{
    chart,
    setup::{self, Need},
    shell::{self, Run},
};

const DENY_WARNINGS: [&str; 2] = ["--", "--deny=warnings"];

pub fn run() -> Result<()> {
    setup::ensure(&[Need::SHELLCHECK, Need::BpfToolchain, Need::RustLinters, Need::CargoDeny, Need::Helm])?;
    let in_ebpf = || {
        let mut cargo = shell::cargo();
        cargo.current_dir(shell::workspace().join("ebpf")).env("RUSTC_BOOTSTRAP", "1");
        cargo
    };

    let in_fuzz = || {
        let mut cargo = shell::cargo();
        cargo.current_dir(shell::workspace().join("fuzz"));
        cargo
    };

    shell::step("Checking the formatting");
    shell::cargo().args(["fmt", "--all", "--check"]).run()?;
    in_ebpf().args(["fmt", "--check"]).run()?;
    in_fuzz().args(["fmt", "--check"]).run()?;
    let scripts = shell::command("find").args(["deploy", "tests", "xtask", "-name", "*.sh"]).read()?;
    shell::command("shellcheck").arg(".ci/run").args(scripts.lines()).run()?;

    shell::step("Checking the chart, and the manifest rendered from it");
    chart::check()?;

    shell::step("Checking the licences and sources of dependencies");
    for manifest in ["Cargo.toml", "ebpf/Cargo.toml"] {
        // The check for advisories is left out: it needs the internet, and its verdict changes with no commit.
        let mut deny = shell::command("cargo-deny");
        deny.args(["--locked", "--workspace", "--manifest-path", manifest, "check", "--config"]);
        deny.arg(shell::workspace().join("deny.toml")).args(["licenses", "sources"]).run()?;
    }

    shell::step("Running clippy");
    shell::cargo().args(["clippy", "--locked", "--workspace", "--all-targets"]).args(DENY_WARNINGS).run()?;
    in_ebpf()
        .args(["clippy", "--locked", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
        .args(DENY_WARNINGS)
        .run()?;
    in_fuzz().args(["clippy", "--locked", "--no-default-features"]).args(DENY_WARNINGS).run()?;

    shell::step("Building the library's documentation");
    let mut doc = shell::cargo();
    doc.env("RUSTDOCFLAGS", "--deny=warnings --deny=missing_docs");
    doc.args(["doc", "--locked", "--no-deps", "--package", "shunt-services"]).run()
}
