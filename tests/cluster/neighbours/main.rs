//! shunt beside the neighbours that need a kernel of their own. `cargo xtask interop` runs this.

mod calico;
mod cilium;
mod compare;
mod kube_network_policies;

use std::{env, process::ExitCode};

use shunt_cluster::*;

/// On each node. It leads to the `kubernetes` Service, so a neighbour cannot start until shunt serves that.
const KUBECONFIG: &str = "/etc/kubernetes/neighbour.conf";

fn main() -> ExitCode {
    run_on_new_clusters(scenarios![calico::ipip, cilium::vxlan, kube_network_policies::bridge_and_ptp])
}

/// The neighbours' files on this machine. A guest has them in `/payload/neighbours`.
fn files() -> String {
    env::var("LAB_FILES").expect("LAB_FILES, which `cargo xtask interop` sets")
}

/// A first install: shunt starts on nodes that have no pod network, and are therefore not ready.
fn install_shunt_before_the_cni(cluster: &Cluster) {
    cluster.on_each_node(|node| {
        node.run("rm /etc/cni/net.d/*; ip route flush root 10.244.0.0/16; iptables -t nat -F POSTROUTING");
    });
    cluster.install_shunt();
    cluster.admin.run("kubectl wait nodes --all --for=condition=Ready=false --timeout=0");
    cluster.on_each_node(|node| node.write(KUBECONFIG, &cluster.admin.in_cluster_kubeconfig()));
}
