//! From shunt to kubeadm's kube-proxy and back under traffic, by the commands of docs/migration.md.

use shunt_cluster::*;
use shunt_lab::{Probe, json};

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
    let have_rules = || {
        let web = cluster.web().cluster_ip().ip().to_string();
        cluster.nodes.iter().map(|node| node.run(list_rules).contains(&web)).collect::<Vec<_>>()
    };
    add_stopped_kube_proxy(cluster, mode);

    under_traffic(cluster.new_flows(), || move_out(cluster));
    cluster.assert_shunt_is_gone();
    assert!(have_rules().iter().all(|&has| has));
    cluster.assert_serves();
    await_health_ports(cluster);

    under_traffic(cluster.new_flows(), || move_in(cluster, mode));
    assert!(have_rules().iter().all(|&has| !has));
    cluster.assert_serves();
    await_health_ports(cluster);
    cluster.admin.run("kubectl -n kube-system delete daemonset,configmap kube-proxy");
}

fn move_out(cluster: &Cluster) {
    let steps = docs::section("migration.md", "From shunt back to kube-proxy");
    under_traffic(connections(cluster), || cluster.follow(&steps));
}

fn connections(cluster: &Cluster) -> Vec<Probe<'static>> {
    cluster.inside_connections().into_iter().chain(cluster.outside_connections()).collect()
}

fn move_in(cluster: &Cluster, mode: &str) {
    let steps = docs::section("migration.md", "From kube-proxy to shunt");
    let (install, rest) = docs::split_before(&steps, "shunt doctor");
    let (switch, removal) = docs::split_before(rest, "removeKubeProxy");

    let mut old = connections(cluster);
    let mut new = under_traffic(borrowed(&mut old), || {
        cluster.follow(install);
        let mut new = connections(cluster);
        under_traffic(borrowed(&mut new), || cluster.follow(switch));
        new
    });
    // IPVS's connections are waited for, so they must end. Conntrack goes on translating the other modes'.
    new.extend(old.into_iter().filter(|_| mode != "ipvs"));
    under_traffic(new, || cluster.follow(removal));
}

fn borrowed<'a>(probes: &'a mut [Probe<'static>]) -> Vec<Probe<'a>> {
    probes.iter_mut().map(|probe| Box::new(probe) as Probe).collect()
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

/// kubeadm's own DaemonSet, as the move to shunt leaves it.
fn add_stopped_kube_proxy(cluster: &Cluster, mode: &str) {
    cluster.on_each_node(|node| node.import("kube-proxy"));
    let (kubeadm, version) = ("kubeadm.k8s.io/v1beta4", cluster.admin.run("kubeadm version --output=short"));
    let init = json!({
        "apiVersion": kubeadm,
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": ROUTER},
        "nodeRegistration": {"name": "router", "criSocket": "unix:///run/lab/none"},
    });
    let settings = json!({
        "apiVersion": kubeadm,
        "kind": "ClusterConfiguration",
        "kubernetesVersion": version.trim(),
        "networking": {"podSubnet": POD_CIDR},
    });
    let proxy =
        json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": mode});
    cluster.admin.run(&format!(
        r#"printf -- '---\n%s\n' '{init}' '{settings}' '{proxy}' > ~/kubeadm.yaml
           kubeadm init phase addon kube-proxy --config ~/kubeadm.yaml --kubeconfig "$KUBECONFIG" --print-manifest |
               sed -e 's|image: .*|image: localhost/kube-proxy:1|' \
                   -e 's|^\( *\)kubernetes.io/os: linux|&\n\1shunt.dev/kube-proxy: "on"|' |
               kubectl apply -f -"#
    ));
}
