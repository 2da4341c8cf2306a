use k8s_openapi::api::{
    core::v1::{Node, Service},
    discovery::v1::EndpointSlice,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shunt_services::{Feeder, NodeView, Options, ServiceName};

use crate::service;

fn typed<K: DeserializeOwned>(object: &Value) -> K {
    serde_json::from_value(object.clone()).unwrap()
}

fn node(name: &str, ip: &str) -> Value {
    let metadata = json!({"name": name, "labels": {"topology.kubernetes.io/zone": name}});
    json!({"kind": "Node", "metadata": metadata, "status": {"addresses": [{"type": "InternalIP", "address": ip}]}})
}

fn changed(feeder: &mut Feeder) -> Option<Vec<String>> {
    Some(feeder.take_delta()?.services.iter().map(|name| name.name().to_owned()).collect())
}

fn served(feeder: &Feeder) -> Vec<String> {
    feeder.view().read().service_names().map(|name| name.name().to_owned()).collect()
}

fn started_with(services: &[Value]) -> Feeder {
    let mut feeder = Feeder::new(Options::new("here"));
    feeder.begin_list::<Service>();
    services.iter().for_each(|service| feeder.apply::<Service>(&typed(service)));
    feeder.end_list::<Service>();
    assert_eq!(changed(&mut feeder), None, "the slices are still to come");
    feeder.begin_list::<EndpointSlice>();
    feeder.end_list::<EndpointSlice>();
    assert_eq!(changed(&mut feeder), Some(served(&feeder)));
    feeder
}

#[test]
fn typed_objects_give_the_view_that_their_text_gives() {
    let endpoint = |ip, zone| json!({"addresses": [ip], "hints": {"forZones": [{"name": zone}]}});
    let slice = json!({
        "kind": "EndpointSlice", "metadata": {"name": "a-1", "labels": {"kubernetes.io/service-name": "a"}},
        "addressType": "IPv4", "ports": [{"port": 8080}],
        "endpoints": [endpoint("10.0.0.1", "here"), endpoint("10.0.0.2", "there")],
    });
    let nodes = [node("here", "192.0.2.1"), node("there", "192.0.2.2")];
    let mut feeder = started_with(&[service("a", 80)]);
    feeder.apply::<EndpointSlice>(&typed(&slice));
    nodes.iter().for_each(|node| feeder.apply::<Node>(&typed(node)));
    let delta = feeder.take_delta().unwrap();
    assert_eq!((delta.services.len(), delta.node, delta.peers.len()), (1, true, 2));

    let text = json!([service("a", 80), slice, nodes]).to_string();
    let (expected, view) = (NodeView::from_manifests(&text, &Options::new("here")).unwrap(), feeder.view());
    let (view, name) = (view.read(), ServiceName::new("default", "a"));
    assert_eq!(view.service(&name).unwrap().ports[0].backends(Default::default()).count(), 1);
    assert_eq!((view.service(&name), view.node()), (expected.service(&name), expected.node()));
    assert!(view.peers().eq(expected.peers()));
}

#[test]
fn objects_go_when_deleted_malformed_or_left_out_of_a_list() {
    let mut feeder = started_with(&["a", "b", "c", "d"].map(|name| service(name, 80)));
    feeder.delete::<Service>(&typed(&service("a", 81)));
    let mut malformed: Service = typed(&service("b", 80));
    malformed.spec.as_mut().unwrap().cluster_ip = Some("garbage".to_owned());
    feeder.apply(&malformed);
    assert_eq!(changed(&mut feeder).unwrap(), ["a", "b"]);

    feeder.begin_list::<Service>();
    feeder.apply::<Service>(&typed(&service("d", 80)));
    assert_eq!(changed(&mut feeder), None);
    feeder.end_list::<Service>();
    assert_eq!(changed(&mut feeder).unwrap(), ["c"]);
    assert_eq!(served(&feeder), ["d"]);
}

#[test]
fn only_this_nodes_deletion_makes_it_ineligible() {
    let mut feeder = started_with(&[]);
    let [here, there] = [node("here", "192.0.2.1"), node("there", "192.0.2.2")].each_ref().map(typed::<Node>);
    feeder.apply(&here);
    feeder.apply(&there);
    feeder.delete(&there);
    assert!(feeder.view().read().node().eligible);
    feeder.delete(&here);
    assert!(!feeder.view().read().node().eligible);
}
