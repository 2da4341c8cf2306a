//! NetworkPolicies, for any engine that enforces them.

use shunt_lab::*;

use crate::compare::{Setting, setting};

pub const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
const PODS: &str = "/api/v1/namespaces/default/pods";

/// Gives each of the lab's pods its object, with its name as its label.
pub fn register_pods(lab: &Lab) {
    let api = lab.api();
    // An earlier scenario may have made it.
    let _ = api.try_call(
        "POST",
        "/api/v1/namespaces/default/serviceaccounts",
        Some(&json!({"metadata": {"name": "default"}})),
    );
    api.call("DELETE", &format!("{PODS}?gracePeriodSeconds=0"), None);
    for pod in lab.pods() {
        let node = lab.nodes().into_iter().find(|node| node.node_name == pod.node_name).unwrap();
        let spec = json!({"nodeName": node.name, "containers": [{"name": "echo", "image": "echo"}]});
        api.call(
            "POST",
            PODS,
            Some(&json!({"metadata": {"name": pod.name, "labels": {"name": pod.name}}, "spec": spec})),
        );
        let ips = FAMILIES.map(|family| json!({"ip": pod.ip(family)}));
        let status = json!({"phase": "Running", "hostIP": node.ip(V4), "podIP": pod.ip(V4), "podIPs": ips});
        api.call("PATCH", &format!("{PODS}/{}/status", pod.name), Some(&json!({"status": status})));
    }
}

/// Each is in force once two pods' direct calls to both remote backends and a near one fare as it says.
pub fn settings<'a>(lab: &'a Lab, families: &'a [Family]) -> Vec<Setting<'a>> {
    let named = |names: &[&str]| json!({"matchExpressions": [{"key": "name", "operator": "In", "values": names}]});
    let blocks = |ranges: [&str; 2]| ranges.map(|range| json!({"ipBlock": {"cidr": range}}));
    let backends = || named(&["a1", "a2", "b2"]);
    let ingress =
        |from: Value| json!({"podSelector": backends(), "policyTypes": ["Ingress"], "ingress": [{"from": from}]});
    let egress = json!({
        "podSelector": named(&["client", "vm"]), "policyTypes": ["Egress"], "egress": [{"to": [{"podSelector": named(&["a2"])}]}],
    });
    let policy = |name, spec: Value, expected: [bool; 6]| {
        setting(name, move || {
            lab.api().call("DELETE", POLICIES, None);
            if !spec.is_null() {
                lab.api().call("POST", POLICIES, Some(&json!({"metadata": {"name": "lab"}, "spec": spec})));
            }
            let clients = [&lab.client, &lab.a3];
            let direct =
                |family| clients.map(|client| [&lab.a1, &lab.a2, &lab.b2].map(|to| client.dial(to.address(family))));
            for &family in families {
                wait_eq(name, Vec::from(expected), || {
                    Vec::from_iter(direct(family).concat().iter().map(|dial| dial.outcome().is_answered()))
                });
            }
        })
    };
    let (open, closed) = ([true; 6], [false; 6]);
    vec![
        policy("no policy", Value::Null, open),
        policy("ingress from the nodes' range", ingress(json!(blocks(["192.0.2.0/24", "2001:db8:2::/64"]))), closed),
        policy(
            "ingress by label",
            ingress(json!([{"podSelector": named(&["client"])}])),
            [true, true, true, false, false, false],
        ),
        policy("ingress from outside", ingress(json!(blocks(["198.51.100.0/24", "2001:db8:100::/64"]))), closed),
        policy("egress to one backend", egress, [false, true, false, true, true, true]),
        policy("deny all", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}), closed),
    ]
}
