//! The commands of docs/upgrade.md.

use std::env;

use shunt_cluster::*;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![a_setting_is_changed_and_rolled_back, the_last_release_is_upgraded_and_rolled_back]
}

fn revision(cluster: &Cluster) -> String {
    cluster.admin.try_run("helm status shunt -n kube-system -o json").json()["version"].to_string()
}

/// The agents' DaemonSet has `field`, as a JSONPath of its first container.
fn container(cluster: &Cluster, field: &str) -> String {
    let path = format!("{{.spec.template.spec.containers[0].{field}}}");
    cluster.admin.run(&format!("kubectl -n kube-system get daemonset shunt -o 'jsonpath={path}'"))
}

fn filled(blocks: &[String], values: &[(&str, &str)]) -> Vec<String> {
    let fill = |block: &String| values.iter().fold(block.clone(), |text, (name, value)| text.replace(name, value));
    blocks.iter().map(fill).collect()
}

fn a_setting_is_changed_and_rolled_back(cluster: &Cluster) {
    let (first, arguments, old) = (revision(cluster), container(cluster, "args"), cluster.agents());
    under_traffic(Vec::from_iter(cluster.all_traffic().into_iter().chain(cluster.health_checks())), || {
        cluster.follow(&docs::section("upgrade.md", "Change a setting"));
        assert!(container(cluster, "args").contains("round-robin"));
        assert!(names(&cluster.agents()).iter().all(|name| !names(&old).contains(name)));
        cluster.follow(&filled(&docs::section("upgrade.md", "Roll back"), &[("REVISION", &first)]));
    });
    assert_eq!(container(cluster, "args"), arguments);
    cluster.assert_serves();
}

fn the_last_release_is_upgraded_and_rolled_back(cluster: &Cluster) {
    let chart = env::var("SHUNT_RELEASED_CHART").expect("the chart, which `cargo xtask cluster-test` unpacks");
    let layouts = || Vec::from_iter(cluster.nodes.iter().map(|node| node.run("ls -d /sys/fs/bpf/shunt/default/v*")));
    let (current, install) = (layouts(), docs::section("install.md", "Install with Helm"));
    cluster.on_each_node(|node| node.import("released"));
    cluster.follow(&docs::section("install.md", "Uninstall with Helm"));
    cluster.follow(&filled(&install, &[("deploy/chart", &format!("{chart} --set image.tag=released"))]));
    let (first, released) = (revision(cluster), layouts());

    let upgrade = filled(&docs::section("upgrade.md", "Upgrade"), &[("$VERSION", env!("CARGO_PKG_VERSION"))]);
    under_traffic(cluster.all_traffic(), || cluster.follow(&upgrade));
    assert_eq!(layouts(), current);
    cluster.assert_serves();

    roll_back_node_by_node(cluster, &first);
    assert_eq!(layouts(), released);
    cluster.await_service(cluster.web());
    cluster.await_dns();
    cluster.assert_serves();
    cluster.follow(&upgrade);
    // Its watch on the API server is still the old release's, and a later move to kube-proxy would wait for it.
    cluster.restart_dns();
}

fn roll_back_node_by_node(cluster: &Cluster, revision: &str) {
    let [roll_back, drain, clean_up, restart] = docs::section("upgrade.md", "Node by node").try_into().unwrap();
    cluster.follow(&filled(&[roll_back], &[("REVISION", revision)]));
    for _ in &cluster.nodes {
        let refusal = "grep 'from a newer shunt' > /dev/null";
        let crashing = cluster.admin.until(
            "an agent that cannot read the layout",
            &format!(
                "for pod in $(kubectl -n kube-system get pods -l {AGENTS} -o name); do
                     kubectl -n kube-system logs $pod | {refusal} && exec kubectl -n kube-system get $pod -o \
                         'jsonpath={{.metadata.name}} {{.spec.nodeName}}'
                 done; false"
            ),
        );
        let (pod, node) = crashing.split_once(' ').unwrap();
        cluster.follow(&filled(std::slice::from_ref(&drain), &[("NODE", node)]));
        cluster.nodes.iter().find(|one| one.name == node).unwrap().follow(&clean_up);
        cluster.follow(&filled(std::slice::from_ref(&restart), &[("POD", pod), (" --watch", "")]));
        cluster.admin.run(&format!("kubectl uncordon {node}"));
    }
    cluster.admin.rolled_out("-n kube-system daemonset/shunt");
}
