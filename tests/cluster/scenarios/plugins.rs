//! The CNI plugins that share shunt's hooks: portmap in netfilter, and bandwidth in traffic control.

use shunt_cluster::*;
use shunt_lab::{Value, json};

/// As in `manifests/workloads.yaml`.
const HOST_PORT: u16 = 9090;

pub fn scenarios() -> Vec<Scenario> {
    scenarios![a_host_port_leads_to_its_pod, a_pod_with_bandwidth_limits_is_served_and_shaped]
}

fn a_host_port_leads_to_its_pod(cluster: &Cluster) {
    for (node, owner) in cluster.nodes.iter().zip(cluster.clients()) {
        let port = node.at(HOST_PORT);
        cluster.outside.reaches(port, &[&owner.name]);
        cluster.nodes.iter().for_each(|node| node.reaches(port, &[&owner.name]));
        cluster.backends().iter().for_each(|pod| pod.reaches(port, &[&owner.name]));
    }
}

fn a_pod_with_bandwidth_limits_is_served_and_shaped(cluster: &Cluster) {
    let labels = json!({"app": "shaped"});
    let limits = json!({"kubernetes.io/ingress-bandwidth": "100M", "kubernetes.io/egress-bandwidth": "100M"});
    let pod = json!({
        "metadata": {"labels": labels, "annotations": limits},
        "spec": {"terminationGracePeriodSeconds": 1, "containers": [{"name": "shaped", "image": "localhost/workload:1"}]},
    });
    let spec = json!({"selector": {"matchLabels": labels}, "template": pod});
    cluster
        .admin
        .apply(&json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "shaped"}, "spec": spec}));
    // The kubelet retries a sandbox that the plugin could not finish, and might win a race in the end.
    eventually("the pods to start", || {
        let failures = cluster.admin.run("kubectl get events --field-selector reason=FailedCreatePodSandBox");
        assert!(!failures.contains("pod/shaped"), "{failures}");
        let ready = cluster.admin.get("daemonset shaped")["status"]["numberReady"].take();
        if ready == cluster.nodes.len() { Ok(()) } else { Err(ready) }
    });

    let (service, pods, backends) =
        (cluster.expose("shaped", "shaped", "Cluster"), cluster.pods("app=shaped"), cluster.backends());
    for (node, pod) in cluster.nodes.iter().zip(&pods) {
        pod.reaches("web:80", &names(&backends));
        node.reaches(service.cluster_ip(), &names(&pods));
        cluster.outside.reaches(service.node_port(node), &names(&pods));
    }
    for (node, pod) in cluster.nodes.iter().zip(&pods) {
        assert_shaped(node, "its own call", || pod.connect(cluster.web().cluster_ip()).echo(TRANSFER).unwrap());
        for entry in &cluster.nodes {
            let what = format!("an outside client's call through {}", entry.name);
            assert_shaped(node, &what, || cluster.connect_from_outside(service.node_port(entry), pod).echo(TRANSFER));
        }
    }
    cluster.admin.run("kubectl delete daemonset,service shaped --cascade=foreground");
}

const TRANSFER: usize = 1 << 20;

/// The plugin's burst is too large for a limit to show in a short transfer, so the bytes through each bucket count.
fn assert_shaped(node: &Node, what: &str, echo: impl FnOnce()) {
    let buckets = || {
        let all: Vec<Value> = serde_json::from_str(&node.run("tc -json -statistics qdisc")).unwrap();
        let buckets = all.iter().filter(|qdisc| qdisc["kind"] == "tbf");
        buckets.map(|qdisc| (qdisc["dev"].to_string(), qdisc["bytes"].as_u64().unwrap())).collect::<Vec<_>>()
    };
    let before = buckets();
    assert_eq!(before.len(), 2, "{} should have one bucket for each direction: {before:?}", node.name);
    echo();
    for ((device, before), (_, after)) in before.into_iter().zip(buckets()) {
        let passed = after - before;
        assert!(passed >= TRANSFER as u64, "the pod on {}, {what}: {passed} bytes passed {device}", node.name);
    }
}
