//! Makes the guests of `tests/cluster`, and runs its scenarios.

mod images;

use std::{fs, path::Path};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::json;

use crate::{
    arch::Arch,
    build,
    guest::{Guest, Kernel, Payload},
    image, lab,
    setup::{self, Need},
    shell::{self, Run},
};

#[derive(Args, Default)]
pub struct Options {
    /// Boot a single node, with this version of Linux [default: a node with each]
    #[arg(long)]
    pub kernel: Option<Kernel>,
    /// Run the scenarios whose names contain one of these
    pub filters: Vec<String>,
}

const PACKAGE: &str = "shunt-cluster";

/// With AppArmor's parser present, containerd confines containers as it does on Ubuntu.
const NODE_PACKAGES: [&str; 6] =
    ["apparmor", "containerd", "containernetworking-plugins", "mount", "runc", "util-linux"];

pub fn run(options: Options) -> Result<()> {
    setup::ensure(&[Need::NETWORK, Need::ControlPlane, Need::Cluster])?;
    let arch = Arch::host()?;
    let agent = lab::agent(|| build::static_agent(arch))?;
    let payload = payload(arch, &agent)?;
    let scenarios = lab::executable(PACKAGE, "--test", "cluster")?;

    let kernels = options.kernel.as_ref().map_or(Kernel::value_variants(), std::slice::from_ref);
    let guests = kernels.iter().map(|&kernel| Guest::new(arch, kernel, &NODE_PACKAGES, &payload));
    let guests = guests.collect::<Result<Vec<_>>>()?;
    let described = kernels.iter().zip(&guests);
    let described = described.map(|(kernel, guest)| json!({ "kernel": kernel.to_string(), "command": guest.command }));

    let versions: Vec<_> = kernels.iter().map(Kernel::to_string).collect();
    shell::step(format!("Starting a cluster with kubelets on Linux {}", versions.join(" and ")));
    let mut test = shell::root_command(scenarios);
    test.env("SHUNT_BIN", agent);
    test.env("LAB_GUESTS", described.collect::<serde_json::Value>().to_string()).args(options.filters).run()
}

fn payload(arch: Arch, agent: &Path) -> Result<Payload> {
    let files = shell::workspace().join("tests/cluster/node");
    let payload = Payload::new(&fs::read_to_string(files.join("init.sh"))?)?;
    for name in ["containerd.toml", "kubelet.yaml"] {
        payload.copy(name, &files.join(name))?;
    }
    payload.copy("shunt.tar", &image::write(arch, agent, image::DEFAULT_NAME)?)?;
    payload.copy("kubelet", &shell::tools_dir().join("kubelet"))?;

    let workload = lab::static_executable(arch, PACKAGE, "--bin", "workload")?;
    payload.copy("workload", &workload)?;
    payload.write("pause.tar", images::of_program(arch, "pause", &workload, &["pause"])?)?;
    payload.write("workload.tar", images::of_program(arch, "workload", &workload, &["pod"])?)?;
    payload.write("coredns.tar", images::of_program(arch, "coredns", &shell::tools_dir().join("coredns"), &[])?)?;
    payload.copy("kube-proxy.tar", &images::kube_proxy(arch)?)?;
    Ok(payload)
}
