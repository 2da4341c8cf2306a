//! The other commands of docs/install.md. Every run begins with those that install the chart.

use shunt_cluster::*;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![the_check_reaches_the_api_server, one_node_is_left_out, helm_and_kubectl_each_install_and_uninstall]
}

fn the_check_reaches_the_api_server(cluster: &Cluster) {
    let [check] = docs::section("install.md", "Connect to a Service").try_into().unwrap();
    let image = check.split_whitespace().find_map(|word| word.strip_prefix("--image=")).unwrap();
    cluster.on_each_node(|node| {
        node.import("curl");
        node.tag("curl", &[&format!("docker.io/{image}")]);
    });
    let printed = cluster.admin.run(&check);
    assert!(printed.contains("gitVersion"), "the check printed {printed:?}");
}

fn one_node_is_left_out(cluster: &Cluster) {
    let (node, web) = (cluster.nodes.last().unwrap(), cluster.web());
    let [keep_off, clean_up, bring_back] =
        docs::section("install.md", "Remove shunt from one node").try_into().unwrap();
    cluster.follow(&[keep_off.replace("NODE", &node.name)]);
    cluster.outside.dial(web.node_port(node)).tcp();
    node.follow(&clean_up);
    cluster.outside.dial(web.node_port(node)).is_refused();
    assert!(!node.run("ls /sys/fs/bpf; nft list tables").contains("shunt"));
    for other in &cluster.nodes[..cluster.nodes.len() - 1] {
        cluster.outside.reaches(web.node_port(other), &names(&cluster.backends()));
    }
    cluster.follow(&[bring_back.replace("NODE", &node.name)]);
    cluster.agents();
    cluster.assert_serves();
}

fn helm_and_kubectl_each_install_and_uninstall(cluster: &Cluster) {
    for (uninstall, install) in
        [("Uninstall with Helm", "Install with kubectl"), ("Uninstall with kubectl", "Install with Helm")]
    {
        cluster.follow(&docs::section("install.md", uninstall));
        cluster.assert_shunt_is_gone();
        for node in &cluster.nodes {
            cluster.outside.dial(cluster.web().node_port(node)).is_refused();
        }
        cluster.follow(&docs::section("install.md", install));
        cluster.assert_serves();
    }
}
