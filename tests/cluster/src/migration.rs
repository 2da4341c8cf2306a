//! From shunt to kubeadm's kube-proxy and back under traffic, by the commands of docs/migration.md.

use shunt_lab::{Probe, json};

use crate::{Cluster, ROUTER, docs, under_traffic};

/// No connection may break.
pub fn move_out(cluster: &Cluster, mode: &str) {
    let steps = docs::section("migration.md", "From shunt back to kube-proxy");
    let (start, rest) = docs::split_before(&steps, "shunt drain");
    let mut throughout = cluster.outside_connections();
    if mode == "ipvs" {
        throughout.extend(cluster.node_connections(&cluster.expose_inside()));
    }
    under_traffic(throughout, || {
        let mut inside = cluster.inside_connections();
        under_traffic(borrowed(&mut inside), || cluster.follow(start));
        if mode == "ipvs" {
            // Those that IPVS could break are waited for, so they must end. Their Service has a node port.
            reconnect_for_ipvs(cluster);
            inside = cluster.pod_connections();
        }
        under_traffic(inside, || cluster.follow(rest));
    });
}

/// Restarts the one client that never ends its connection, once it would not take the socket way again.
pub fn reconnect_for_ipvs(cluster: &Cluster) {
    for agent in cluster.agents() {
        let status = format!("kubectl -n kube-system exec {} -- shunt status -o json", agent.name);
        cluster.admin.until("pods to leave the socket way", &format!("{status} | grep '\"socketLb\": *\"host\"'"));
    }
    cluster.restart_dns();
}

/// The steps of [`move_out`], on a cluster that has no workloads.
pub fn hand_over(cluster: &Cluster) {
    cluster.follow(&docs::section("migration.md", "From shunt back to kube-proxy"));
}

fn connections(cluster: &Cluster) -> Vec<Probe<'static>> {
    cluster.inside_connections().into_iter().chain(cluster.outside_connections()).collect()
}

pub fn move_in(cluster: &Cluster, mode: &str) {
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

/// Whether the command shows the Service's cluster IP, on each node.
pub fn have_rules(cluster: &Cluster, list_rules: &str) -> Vec<bool> {
    let web = cluster.web().cluster_ip().ip().to_string();
    cluster.nodes.iter().map(|node| node.run(list_rules).contains(&web)).collect()
}

/// kubeadm's own DaemonSet, as the move to shunt leaves it.
pub fn add_stopped_kube_proxy(cluster: &Cluster, mode: &str) {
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
        "networking": {"podSubnet": cluster.pod_ranges},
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
