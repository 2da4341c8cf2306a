//! Pods, agents and nodes that come and go.

use shunt_cluster::*;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![a_rolling_update_fails_no_request, an_upgrade_of_the_agents_breaks_nothing, a_rebooted_node_serves_again]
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

fn an_upgrade_of_the_agents_breaks_nothing(cluster: &Cluster) {
    let old = cluster.agents();
    let probes = [cluster.new_flows(), cluster.inside_connections(), cluster.outside_connections()];
    let new = under_traffic(probes.into_iter().flatten().collect(), || {
        cluster.admin.run("helm upgrade shunt deploy/chart -n kube-system --reuse-values --set algorithm=maglev");
        cluster.admin.rolled_out("-n kube-system daemonset/shunt");
        cluster.agents()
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
