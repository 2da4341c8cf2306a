//! This node and its peers.

use std::net::IpAddr;

use serde_json::json;

use crate::{endpoint, names, node, options, replace, service, slice, view, view_with, with};

fn texts(ips: &[IpAddr]) -> Vec<String> {
    ips.iter().map(ToString::to_string).collect()
}

#[test]
fn addresses() {
    let reported = [
        ("Hostname", "here"),
        ("ExternalIP", "203.0.113.1"),
        ("InternalIP", "fd00::1"),
        ("InternalIP", "fd00::2"),
        ("ExternalIP", "fd00::1"),
    ];
    let reported: Vec<_> = reported.iter().map(|(kind, address)| json!({"type": kind, "address": address})).collect();
    let objects = [with(node("", "a"), json!({"status": {"addresses": reported}}))];
    assert_eq!(texts(&view(&objects).peer("here").unwrap().addresses), ["fd00::1", "fd00::2", "203.0.113.1"]);
    for (chosen, expected) in [
        (None, ["fd00::1", "203.0.113.1"]),
        (Some("0.0.0.0"), ["fd00::1", "203.0.113.1"]),
        (Some("192.0.2.9"), ["192.0.2.9", "fd00::1"]),
    ] {
        let mut options = options();
        options.node_ip = chosen.map(|ip| ip.parse().unwrap());
        assert_eq!(texts(&view_with(&options, &objects).node().ips), expected, "{chosen:?}");
    }
}

#[test]
fn pod_ranges_come_from_either_field() {
    for spec in
        [json!({"podCIDR": "10.244.1.0/24"}), json!({"podCIDR": "10.244.1.0/24", "podCIDRs": ["10.244.1.0/24"]})]
    {
        let view = view(&[with(node("192.0.2.1", "a"), json!({"spec": spec}))]);
        assert_eq!(view.node().pod_cidrs, ["10.244.1.0/24".parse().unwrap()]);
    }
}

#[test]
fn eligibility() {
    for (patch, eligible) in [
        (json!({"spec": {"taints": [{"key": "node.kubernetes.io/unschedulable"}]}}), true),
        (json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}}), false),
        (json!({"metadata": {"deletionTimestamp": "2025-01-01T00:00:00Z"}}), false),
    ] {
        assert_eq!(view(&[with(node("192.0.2.1", "a"), patch)]).node().eligible, eligible);
    }
    assert!(view(&[]).node().eligible, "manifests need no Node");
}

#[test]
fn a_change_touches_only_the_services_that_depend_on_it() {
    let cluster = |ip, zone| {
        [
            node(ip, zone),
            service("plain", json!({})),
            service(
                "guarded",
                json!({"clusterIP": "10.96.0.2", "type": "LoadBalancer", "loadBalancerSourceRanges": ["192.0.2.0/24"]}),
            ),
            service("hinted", json!({"clusterIP": "10.96.0.3"})),
            slice("hinted-1", "hinted", json!([endpoint("10.0.0.1", "zone=a")])),
        ]
    };
    let mut view = view(&cluster("192.0.2.1", "a"));
    let delta = replace(&mut view, &cluster("198.51.100.1", "a"));
    assert_eq!((names(&delta), delta.node, delta.peers.len()), (vec!["guarded"], true, 1));
    let delta = replace(&mut view, &cluster("198.51.100.1", "b"));
    assert_eq!((names(&delta), delta.node, delta.peers.len()), (vec!["hinted"], true, 0));
}
