//! Pods and nodes that come and go.

use shunt_cluster::*;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![a_rolling_update_fails_no_request, a_rebooted_node_serves_again]
}

fn a_rolling_update_fails_no_request(cluster: &Cluster) {
    let old = cluster.backends();
    let new = under_traffic(cluster.new_flows(), || {
        cluster.admin.run("kubectl rollout restart daemonset/web");
        cluster.admin.rolled_out("daemonset/web");
        cluster.backends()
    });
    assert!(names(&new).iter().all(|name| !names(&old).contains(name)));
    cluster.assert_serves();
}

/// The first node has CoreDNS, which cannot start serving until the agent has.
fn a_rebooted_node_serves_again(cluster: &Cluster) {
    let node = &cluster.nodes[0];
    let labels = [AGENTS, "app=web", "app=client"];
    let before = labels.map(|label| cluster.pods(label)[0].restarts());
    node.reboot();
    // Until the kubelet is back, the API server shows the pods as they were.
    for (label, restarts) in labels.into_iter().zip(before) {
        eventually(&format!("{label} to start again"), || {
            let now = cluster.pods(label)[0].restarts();
            if now > restarts { Ok(()) } else { Err(now) }
        });
    }
    cluster.await_service(cluster.web());
    cluster.await_dns();
    cluster.assert_serves();
    assert_eq!(cluster.agents()[0].restarts(), before[0] + 1, "the agent did not start at its first try");
}
