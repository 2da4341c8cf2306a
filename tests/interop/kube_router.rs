//! kube-router's NetworkPolicy engine, which k3s has built in.

use shunt_lab::*;

use crate::{compare::compare, policies, root::Root};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(network_policies)]
}

fn network_policies(lab: &Lab) {
    policies::register_pods(lab);
    let _daemons = lab.nodes().map(|node| {
        let root = Root::new(node);
        root.install("kube-router");
        root.add_kubeconfig(lab);
        let flags = "--run-firewall --run-router=false --run-service-proxy=false --enable-cni=false \
                     --service-cluster-ip-range 10.96.0.0/12 --kubeconfig /kubeconfig";
        root.start("kube-router", &format!("kube-router {flags} --hostname-override {}", node.name))
    });
    // A sync rewrites the whole filter table, and so removes any chain that kube-proxy makes meanwhile.
    for node in lab.nodes() {
        wait_until("kube-router's first sync", || node.run("nft list ruleset 2>&1").contains("KUBE-POD-FW-"));
    }
    // For an IPv6 ipBlock, this version writes a rule that names a set which it has not made.
    compare(lab, "iptables", &[V4], &policies::settings(lab, &[V4]));
}
