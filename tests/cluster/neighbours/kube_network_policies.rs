//! kube-network-policies, which judges each flow's first packet in user space.

use shunt_cluster::*;

use crate::{KUBECONFIG, compare::compare};

pub fn bridge_and_ptp(cluster: &Cluster) {
    cluster.populate();
    cluster.on_each_node(|node| {
        node.write(KUBECONFIG, &cluster.admin.in_cluster_kubeconfig());
        let flags = format!("--kubeconfig {KUBECONFIG} --hostname-override {} --disable-nri", node.name);
        node.start("policies", &format!("/payload/neighbours/kube-network-policies {flags}"));
    });
    compare(cluster, "nftables");
}
