//! The view depends on which objects exist, never on how they came to, and deltas miss nothing.

use std::collections::BTreeMap;

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};
use shunt_services::{NodeView, Service, ServiceName};

use crate::{PROXY_NAME, balanced, endpoint, labelled, node, replace, service, slice, view, with};

/// Few names and addresses, so that objects collide all the time.
const SERVICES: &[&str] = &["a", "b", "c", "istiod"];
const SLICES: &[&str] = &["s1", "s2", "s3", "s4"];
const FRONTENDS: &[&str] = &["10.96.0.1", "10.96.0.2", "10.96.0.3", "fd00::1"];
const BACKENDS: &[&str] = &["10.0.0.1", "10.0.0.2", "10.0.0.3"];
const STATES: &[&str] = &["", "here", "unready", "here draining", "zone=a", "zone=b", "node=here zone=b"];

fn any_service() -> impl Strategy<Value = Value> {
    let cluster_ips = (option::of(select(&FRONTENDS[..3])), option::of(select(&FRONTENDS[3..])));
    let cluster_ips = cluster_ips.prop_map(|(v4, v6)| Vec::from_iter(v4.into_iter().chain(v6))).prop_shuffle();
    let addresses = (cluster_ips, vec(select(FRONTENDS), 0..2), select(FRONTENDS));
    let rest = (80..82, 2020..2022, option::weighted(0.2, Just("other")), vec(Just("192.0.2.0/24"), 0..2));
    (select(SERVICES), addresses, rest).prop_map(|(name, (cluster, external, vip), (port, year, proxy, ranges))| {
        let ports = json!([{"port": port, "nodePort": 30000 + port}]);
        let spec = json!({"clusterIP": null, "clusterIPs": cluster, "externalIPs": external,
            "ports": ports, "loadBalancerSourceRanges": ranges});
        let created = json!({"metadata": {"creationTimestamp": format!("{year}-01-01T00:00:00Z")}});
        let service = with(balanced(service(name, spec), json!([{"ip": vip}])), created);
        proxy.into_iter().fold(service, |service, proxy| labelled(service, PROXY_NAME, proxy))
    })
}

fn any_slice() -> impl Strategy<Value = Value> {
    let endpoints = vec((select(BACKENDS), select(STATES)).prop_map(|(ip, words)| endpoint(ip, words)), 0..4);
    (select(SLICES), select(SERVICES), endpoints, 1..4_u16).prop_map(|(name, owner, endpoints, weight)| {
        let annotation = json!({"metadata": {"annotations": {"shunt.dev/weight": weight.to_string()}}});
        with(slice(name, owner, endpoints.into()), annotation)
    })
}

/// An object, and whether it is written or deleted.
fn any_event() -> impl Strategy<Value = (Value, bool)> {
    let any_node = (select(&["192.0.2.1", "198.51.100.1"]), select(&["a", "b"])).prop_map(|(ip, zone)| node(ip, zone));
    (prop_oneof![3 => any_service(), 3 => any_slice(), 1 => any_node], proptest::bool::weighted(0.8))
}

fn all_services(view: &NodeView) -> BTreeMap<ServiceName, Service> {
    view.service_names().map(|name| (name.clone(), view.service(name).unwrap())).collect()
}

proptest! {
    #![proptest_config(Config {
        cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn any_history_ends_in_the_view_of_a_fresh_start(events in vec(any_event(), 1..30)) {
        let mut objects = BTreeMap::new();
        let mut live = view(&[]);
        // What a proxy would hold if it looked only where deltas point.
        let (mut mirror, mut mirrored_node, mut mesh) = (BTreeMap::new(), live.node().clone(), false);
        for (object, written) in events {
            let name = object["metadata"]["name"].to_string();
            if written { objects.insert(name, object) } else { objects.remove(&name) };
            let current: Vec<_> = objects.values().cloned().collect();
            let delta = replace(&mut live, &current);
            for name in delta.services {
                match live.service(&name) {
                    Some(service) => mirror.insert(name, service),
                    None => mirror.remove(&name),
                };
            }
            if delta.node {
                mirrored_node = live.node().clone();
            }
            if delta.mesh {
                mesh = live.mesh_detected();
            }
            let fresh = view(&current);
            prop_assert_eq!(&mirror, &all_services(&fresh));
            prop_assert_eq!((&mirrored_node, mesh), (fresh.node(), fresh.mesh_detected()));
        }
        prop_assert_eq!(all_services(&live), mirror);
    }
}
