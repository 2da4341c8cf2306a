//! Which endpoints are backends.

use serde_json::{Value, json};
use shunt_services::{
    Selection::{self, *},
    TrafficPolicy,
};

use crate::{endpoint, get, labelled, node, service, slice, view, with};

/// The standing of each endpoint, for a node in zone `a`.
fn select(policy: TrafficPolicy, endpoints: &[&str]) -> Vec<Selection> {
    let endpoints = endpoints.iter().enumerate().map(|(index, words)| endpoint(&format!("10.0.0.{index}"), words));
    let view = view(&[node("192.0.2.1", "a"), service("web", json!({})), slice("web-1", "web", endpoints.collect())]);
    get(&view, "web").ports[0].endpoints.iter().map(|endpoint| endpoint.selection(policy)).collect()
}

#[test]
fn the_cluster_set() {
    let table: &[(&[&str], &[Selection])] = &[
        (&["", "here", "nowhere"], &[Selected, Selected, Selected]),
        (&["", "unready", "draining", "stopped"], &[Selected, NotReady, Terminating, NotReady]),
        (&["unready", "draining", "stopped"], &[NotReady, Selected, NotReady]),
        (&["terminating", "draining"], &[Selected, Terminating]),
        (&["zone=a", "zone=b"], &[Selected, HintedForOtherZone]),
        (&["zone=a", "zone=b", ""], &[Selected, Selected, Selected]),
        (&["zone=a", "zone=b", "unready"], &[Selected, HintedForOtherZone, NotReady]),
        (&["zone=b", "zone=c"], &[Selected, Selected]),
        (&["zone=a draining", "zone=b"], &[Terminating, Selected]),
        (&["zone=a draining", "zone=b draining"], &[Selected, Selected]),
        (&["node=here zone=b", "node=there zone=a"], &[Selected, HintedForOtherNode]),
        (&["node=there zone=b", "node=there zone=a"], &[HintedForOtherZone, Selected]),
        (&["node=here zone=b", "zone=a"], &[HintedForOtherZone, Selected]),
        (&["node=here unready", "node=there"], &[NotReady, Selected]),
    ];
    for (endpoints, expected) in table {
        assert_eq!(select(TrafficPolicy::Cluster, endpoints), *expected, "{endpoints:?}");
    }
}

#[test]
fn the_local_set() {
    let table: &[(&[&str], &[Selection])] = &[
        (&["here", "", "nowhere"], &[Selected, OnOtherNode, OnOtherNode]),
        (&["here", "here draining", "here unready"], &[Selected, Terminating, NotReady]),
        (&["", "here draining", "here stopped"], &[OnOtherNode, Selected, NotReady]),
        (&["here zone=b", "zone=a"], &[Selected, OnOtherNode]),
    ];
    for (endpoints, expected) in table {
        assert_eq!(select(TrafficPolicy::Local, endpoints), *expected, "{endpoints:?}");
    }
}

#[test]
fn zone_hints_need_a_zone() {
    let endpoints = json!([endpoint("10.0.0.1", "zone="), endpoint("10.0.0.2", "zone=b")]);
    let view = view(&[node("192.0.2.1", ""), service("web", json!({})), slice("web-1", "web", endpoints)]);
    assert_eq!(get(&view, "web").ports[0].backends(TrafficPolicy::Cluster).count(), 2);
}

#[test]
fn of_duplicates_the_fittest_stays_whichever_slice_it_is_in() {
    for (better, worse) in [("", "here draining"), ("unready", "draining"), ("", "here unready"), ("here", "")] {
        for (first, second) in [("a", "b"), ("b", "a")] {
            let copy = |words, pod| json!([with(endpoint("10.0.0.1", words), json!({"targetRef": {"name": pod}}))]);
            let slices = [slice(first, "web", copy(better, "better")), slice(second, "web", copy(worse, "worse"))];
            let web = get(&view(&[&slices[..], &[service("web", json!({}))]].concat()), "web");
            let pods: Vec<_> = web.ports[0].endpoints.iter().map(|endpoint| endpoint.pod.as_deref()).collect();
            assert_eq!(pods, [Some("better")], "{better:?} against {worse:?}");
        }
    }
}

fn addresses(objects: &[Value]) -> Vec<Vec<String>> {
    let ports = get(&view(objects), "web").ports;
    ports.iter().map(|port| port.endpoints.iter().map(|endpoint| endpoint.address.to_string()).collect()).collect()
}

#[test]
fn ports_join_on_name_protocol_and_family() {
    let ports = json!([{"name": "http", "port": 80}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    let with_ports = |name, ip, ports| with(slice(name, "web", json!([endpoint(ip, "")])), json!({"ports": ports}));
    let found = addresses(&[
        service("web", json!({"clusterIPs": ["10.96.0.1", "fd00::1"], "ports": ports})),
        with_ports("a", "10.0.0.2", json!([{"name": "http", "port": 8080}, {"name": "dns", "port": 53}])),
        with_ports("b", "10.0.0.1", json!([{"name": "http", "port": 9090}, {"name": "other", "port": 1}])),
        with_ports("c", "10.0.0.3", json!([{"name": "http"}, {"name": "dns", "protocol": "UDP", "port": 0}])),
        with_ports("d", "fd00:1::1", json!([{"name": "dns", "protocol": "UDP", "port": 5353}])),
    ]);
    assert_eq!(found, [vec!["10.0.0.1:9090", "10.0.0.2:8080"], vec![], vec![], vec!["[fd00:1::1]:5353"]]);
}

#[test]
fn slices_and_addresses_that_do_not_count() {
    let one = |name, ip| slice(name, "web", json!([endpoint(ip, "")]));
    let mixed = json!([{"addresses": ["010.0.0.010", "10.0.0.2"]}, {"addresses": []},
        {"addresses": ["fd00::1"]}, {"addresses": ["?"]}]);
    let found = addresses(&[
        service("web", json!({})),
        with(slice("mixed", "web", mixed), json!({"addressType": "IPv4"})),
        with(one("fqdn", "10.0.0.3"), json!({"addressType": "FQDN"})),
        labelled(one("headless", "10.0.0.4"), "service.kubernetes.io/headless", ""),
        with(one("elsewhere", "10.0.0.5"), json!({"metadata": {"namespace": "other"}})),
        with(one("unlabelled", "10.0.0.6"), json!({"metadata": {"labels": null}})),
    ]);
    assert_eq!(found, [["10.0.0.10:8080"]]);
}

#[test]
fn pod_names_stay_with_their_addresses() {
    let of = |ip, kind, name| json!({"addresses": [ip], "targetRef": {"kind": kind, "name": name}});
    let endpoints = json!([of("10.0.0.3", "Pod", "c"), of("10.0.0.2", "Node", "b"), of("10.0.0.1", "Pod", "a")]);
    let web = get(&view(&[service("web", json!({})), slice("web-1", "web", endpoints)]), "web");
    let pods: Vec<_> = web.ports[0].endpoints.iter().map(|endpoint| endpoint.pod.as_deref()).collect();
    assert_eq!(pods, [Some("a"), None, Some("c")]);
}

#[test]
fn weights() {
    for (text, expected) in [("0", 0), (" 65535 ", 65535), ("65536", 1), ("-1", 1), ("1.5", 1), ("", 1)] {
        let annotation = json!({"metadata": {"annotations": {"shunt.dev/weight": text}}});
        let weighted = with(slice("a", "web", json!([endpoint("10.0.0.1", "")])), annotation);
        let view = view(&[service("web", json!({})), weighted, slice("b", "web", json!([endpoint("10.0.0.2", "")]))]);
        let weights: Vec<_> = get(&view, "web").ports[0].endpoints.iter().map(|endpoint| endpoint.weight).collect();
        assert_eq!(weights, [expected, 1], "{text:?}");
    }
}
