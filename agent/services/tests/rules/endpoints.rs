//! `kind: Endpoints` in a file.

use serde_json::{Value, json};
use shunt_services::{NodeView, TrafficPolicy};

use crate::{endpoint, get, names, node, refusal, replace, service, slice, view};

fn endpoints(subsets: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "web"}, "subsets": subsets})
}

/// For each port and family.
fn backends(view: &NodeView, policy: TrafficPolicy) -> Vec<String> {
    let ports = get(view, "web").ports.into_iter();
    ports.map(|port| Vec::from_iter(port.backends(policy).map(|one| one.address.to_string())).join(" ")).collect()
}

#[test]
fn its_ready_addresses_are_the_backends() {
    let ports = json!([{"name": "http", "port": 80}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    let web = service("web", json!({"clusterIPs": ["10.96.0.1", "fd00::1"], "ports": ports}));
    let subsets = json!([
        {
            "addresses": [{"ip": "10.0.0.1", "nodeName": "here"}, {"ip": "fd00:1::1"}],
            "notReadyAddresses": [{"ip": "10.0.0.2", "nodeName": "here"}],
            "ports": [{"name": "http", "port": 8080}],
        },
        {
            "addresses": [{"ip": "10.0.0.3"}],
            "ports": [{"name": "http", "port": 9090}, {"name": "dns", "port": 5353, "protocol": "UDP"}],
        },
    ]);
    let mut view = view(&[web.clone(), json!({"kind": "EndpointsList", "items": [endpoints(subsets)]})]);
    let all = ["10.0.0.1:8080 10.0.0.3:9090", "[fd00:1::1]:8080", "10.0.0.3:5353", ""];
    assert_eq!(backends(&view, TrafficPolicy::Cluster), all);
    assert_eq!(backends(&view, TrafficPolicy::Local), ["10.0.0.1:8080", "", "", ""]);
    assert_eq!(get(&view, "web").ports[0].endpoints.len(), 3);

    assert_eq!(names(&replace(&mut view, &[web, endpoints(Value::Null)])), ["web"]);
    assert_eq!(backends(&view, TrafficPolicy::Cluster), [""; 4]);
}

#[test]
fn beside_the_slices_that_a_cluster_made_of_it_it_changes_nothing() {
    let hinted = slice("web-zzzzz", "web", json!([endpoint("10.0.0.1", "zone=a"), endpoint("10.0.0.2", "zone=b")]));
    let subsets = json!([{"addresses": [{"ip": "10.0.0.1"}, {"ip": "10.0.0.2"}], "ports": [{"port": 8080}]}]);
    let view = view(&[service("web", json!({})), hinted, endpoints(subsets), node("192.0.2.1", "a")]);
    assert_eq!(backends(&view, TrafficPolicy::Cluster), ["10.0.0.1:8080"]);
}

#[test]
fn a_later_definition_replaces_all_of_an_earlier_one() {
    let subset = |ip| json!({"addresses": [{"ip": ip}], "ports": [{"port": 8080}]});
    let (earlier, later) = (json!([subset("10.0.0.1"), subset("10.0.0.2")]), json!([subset("10.0.0.3")]));
    let view = view(&[service("web", json!({})), endpoints(earlier), endpoints(later)]);
    assert_eq!(backends(&view, TrafficPolicy::Cluster), ["10.0.0.3:8080"]);
}

#[test]
fn its_mistakes_are_refused() {
    for (subset, expected) in [
        (json!({"addresses": [{"ip": "db.example"}]}), "addresses[0].ip: \"db.example\" is not an IP address"),
        (json!({"addresses": ["10.0.0.1"]}), "addresses[0]: expected fields"),
        (json!({"address": []}), "address: unknown field; did you mean `addresses`?"),
        (json!({"ports": [{"port": 1}, {"port": 2}]}), "ports[1]: an earlier port has the same name"),
        (json!({"ports": [{"port": 1, "protocol": "udp"}]}), "ports[0].protocol: \"udp\" is none of"),
    ] {
        let error = refusal(&endpoints(json!([subset])).to_string());
        assert!(error.starts_with(&format!("manifests:1: subsets[0].{expected}")), "{error}");
    }
}
