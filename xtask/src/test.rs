//! Everything that a change must pass.

use std::process::Command;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::{
    arch::Arch,
    build, cluster_test,
    guest::Kernel,
    image, interop, lint, released,
    setup::{self, Need},
    shell::{self, Run},
    vm_test,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Stage {
    /// Formatting, clippy, documentation, licences and the chart
    Lint,
    /// Each crate's own tests, packet-level tests included
    Unit,
    /// The release binary and its image, against a real API server
    E2e,
    /// Real CNIs and firewalls. It runs only when named, or with --all
    Interop,
    /// Other kernels, under QEMU
    Vm,
    /// The chart under a real kubelet, in QEMU
    Cluster,
    /// `cargo package` of the library
    Package,
}

#[derive(Args)]
pub struct Options {
    /// Run only these stages
    stages: Vec<Stage>,
    /// Run the long matrix too: every guest scenario on both kernels, arm64, real neighbours, and the whole cluster suite
    #[arg(long)]
    all: bool,
    /// Arguments for the harness of the unit and e2e stages, such as a part of the names to run
    #[arg(last = true)]
    harness_args: Vec<String>,
}

pub fn run(Options { stages, all, harness_args }: &Options) -> Result<()> {
    if stages.is_empty() {
        setup::ensure(Need::ALL)?;
    }
    for stage in Stage::value_variants().iter().filter(|stage| stages.is_empty() || stages.contains(stage)) {
        match stage {
            Stage::Lint => lint::run()?,
            Stage::Unit => unit(harness_args)?,
            Stage::E2e => end_to_end(harness_args)?,
            Stage::Interop if stages.is_empty() && !all => {}
            Stage::Interop => interop::run(Default::default())?,
            Stage::Vm if *all => every_guest()?,
            Stage::Vm => vm_test::run(Default::default())?,
            Stage::Cluster if *all => cluster_test::run(Default::default())?,
            Stage::Cluster => one_kubelet()?,
            Stage::Package => package()?,
        }
    }
    shell::step("All passed");
    Ok(())
}

fn every_guest() -> Result<()> {
    for &kernel in Kernel::value_variants() {
        // The kernel without BTF lacks the drivers that the long list needs.
        vm_test::run(vm_test::Options { kernel, all: kernel != Kernel::WithoutBtf, ..Default::default() })?;
    }
    let other = if Arch::host()? == Arch::Amd64 { Arch::Arm64 } else { Arch::Amd64 };
    vm_test::run(vm_test::Options { arch: Some(other), ..Default::default() })
}

fn one_kubelet() -> Result<()> {
    cluster_test::run(cluster_test::Options { kernel: Some(Kernel::Linux6_12), filters: vec!["services::".into()] })
}

fn unit(harness_args: &[String]) -> Result<()> {
    setup::ensure(&[Need::NETWORK, Need::BpfToolchain, Need::ControlPlane])?;
    shell::step("Running the unit tests");
    cargo_test()?
        .args(["--workspace", "--exclude", "shunt-lab", "--exclude", "shunt-cluster", "--"])
        .args(harness_args)
        .run()
}

fn end_to_end(harness_args: &[String]) -> Result<()> {
    setup::ensure(&[Need::NETWORK, Need::TEST_TOOLS, Need::ControlPlane])?;
    let arch = Arch::host()?;
    let binary = build::static_agent(arch)?;
    let image = image::write(arch, &binary, image::DEFAULT_NAME)?;
    let released = released::agents()?;
    shell::step("Running the end-to-end tests");
    let mut test = cargo_test()?;
    test.env("SHUNT_BIN", binary)
        .env("SHUNT_RELEASES", released)
        .env("SHUNT_IMAGE", image)
        .args(["--package", "shunt-lab", "--"])
        .args(harness_args)
        .run()
}

fn package() -> Result<()> {
    shell::step("Packaging the library");
    shell::cargo().args(["package", "--locked", "--allow-dirty", "--package", "shunt-services"]).run()
}

/// Builds as this user, and runs the tests as root, which BPF and namespaces need.
fn cargo_test() -> Result<Command> {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--locked", "--no-fail-fast"]);
    if !shell::is_root() {
        let sudo = shell::root_command("env");
        let words: Vec<_> =
            [sudo.get_program()].into_iter().chain(sudo.get_args()).map(|word| word.to_string_lossy()).collect();
        cargo.arg("--config").arg(format!("target.'cfg(unix)'.runner={}", serde_json::to_string(&words)?));
    }
    Ok(cargo)
}
