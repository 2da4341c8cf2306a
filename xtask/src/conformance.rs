//! Runs Kubernetes' own tests of Services on the cluster with kubelets.

use anyhow::Result;
use clap::Args;

use crate::{
    arch::Arch,
    cluster_test::{self, Nodes, images},
    go, lab, shell,
};

#[derive(Args, Default)]
pub struct Options {
    /// Run them against kube-proxy. Any that fails against shunt is run against kube-proxy in any case
    #[arg(long)]
    kube_proxy: bool,
    /// Run the tests whose names contain one of these
    filters: Vec<String>,
}

const TESTS: &str = "k8s.io/kubernetes/test";

pub fn run(Options { kube_proxy, filters }: Options) -> Result<()> {
    let (arch, nodes) = (Arch::host()?, Nodes::new(&[])?);
    let suite = go::KUBERNETES.tests(&format!("{TESTS}/e2e"))?;
    let agnhost = go::KUBERNETES.program(&format!("{TESTS}/images/agnhost"))?;
    let regression = go::KUBERNETES.program(&format!("{TESTS}/images/regression-issue-74839"))?;
    nodes.payload.copy("agnhost.tar", &images::agnhost(arch, &agnhost)?)?;
    nodes.payload.write("regression.tar", images::of_program(arch, "regression", &regression, &[])?)?;

    let mut test = shell::root_command(lab::executable(cluster_test::PACKAGE, "--test", "conformance")?);
    test.env("LAB_E2E", suite).args(kube_proxy.then_some("--kube-proxy")).args(filters);
    nodes.run(&cluster_test::KERNELS, &mut test)
}
