//! From shunt to kubeadm's kube-proxy and back under traffic, by the commands of docs/migration.md.

use shunt_cluster::{
    migration::{add_stopped_kube_proxy, have_rules, move_in, move_out},
    *,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![with_iptables_mode, with_nftables_mode, with_ipvs_mode]
}

fn with_iptables_mode(cluster: &Cluster) {
    out_and_in(cluster, "iptables", "iptables-save -t nat");
}

fn with_nftables_mode(cluster: &Cluster) {
    out_and_in(cluster, "nftables", "nft list table ip kube-proxy || true");
}

fn with_ipvs_mode(cluster: &Cluster) {
    out_and_in(cluster, "ipvs", "ip address show type dummy");
}

/// `list_rules` is a command that shows each cluster IP while kube-proxy's rules are there.
fn out_and_in(cluster: &Cluster, mode: &str, list_rules: &str) {
    add_stopped_kube_proxy(cluster, mode);

    under_traffic(cluster.new_flows(), || move_out(cluster, mode));
    cluster.assert_shunt_is_gone();
    assert!(have_rules(cluster, list_rules).iter().all(|&has| has));
    cluster.assert_serves();
    await_health_ports(cluster);

    under_traffic(cluster.new_flows(), || move_in(cluster, mode));
    assert!(have_rules(cluster, list_rules).iter().all(|&has| !has));
    cluster.assert_serves();
    await_health_ports(cluster);
    cluster.admin.run("kubectl -n kube-system delete daemonset,configmap kube-proxy");
}

/// The port that cloud load balancers check passes from one proxy to the other.
fn await_health_ports(cluster: &Cluster) {
    for node in &cluster.nodes {
        eventually("a healthy proxy", || match cluster.outside.http_status(node.at(10256), "/healthz") {
            Some(200) => Ok(()),
            other => Err(other),
        });
    }
}
