//! The other commands of docs/install.md. Every run begins with those that install the chart.

use shunt_cluster::*;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![helm_and_kubectl_each_install_and_uninstall]
}

fn helm_and_kubectl_each_install_and_uninstall(cluster: &Cluster) {
    for (uninstall, install) in [("Uninstall", "Install with kubectl"), ("Uninstall with kubectl", "Install with Helm")]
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
