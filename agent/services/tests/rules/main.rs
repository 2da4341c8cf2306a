//! kube-proxy's rules, from manifest text to the view.

mod conflicts;
mod endpoints;
mod forms;
mod frontends;
mod limits;
mod mistakes;
mod node;
mod order;
mod outlines;
mod selection;

use serde_json::{Value, json};
use shunt_services::{Delta, NodeView, Options, Service, ServiceName};

const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

fn options() -> Options {
    let mut options = Options::new("here");
    options.annotation_prefix = Some("shunt.dev/".to_owned());
    options.weight_annotation = Some("shunt.dev/weight".to_owned());
    options
}

fn view(objects: &[Value]) -> NodeView {
    view_with(&options(), objects)
}

fn view_with(options: &Options, objects: &[Value]) -> NodeView {
    NodeView::from_manifests(&json!(objects).to_string(), options).unwrap()
}

/// Why a text is refused.
fn refusal(text: &str) -> String {
    NodeView::from_manifests(text, &options()).unwrap_err().to_string()
}

fn replace(view: &mut NodeView, objects: &[Value]) -> Delta {
    view.replace_manifests(&json!(objects).to_string()).unwrap()
}

fn get(view: &NodeView, name: &str) -> Service {
    view.service(&ServiceName::new("default", name)).unwrap()
}

fn names(delta: &Delta) -> Vec<&str> {
    delta.services.iter().map(ServiceName::name).collect()
}

fn frontends(view: &NodeView, name: &str) -> Vec<String> {
    let all = get(view, name).ports.into_iter().flat_map(|port| port.frontends);
    all.map(|frontend| format!("{:?} {}", frontend.kind, frontend.address)).collect()
}

/// `base` with `patch` laid over it, map by map.
fn with(mut base: Value, patch: Value) -> Value {
    match (&mut base, patch) {
        (Value::Object(fields), Value::Object(patch)) => {
            for (key, value) in patch {
                let merged = with(fields.remove(&key).unwrap_or_default(), value);
                fields.insert(key, merged);
            }
            base
        }
        (_, patch) => patch,
    }
}

fn service(name: &str, spec: Value) -> Value {
    let spec = with(json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80}]}), spec);
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

fn labelled(object: Value, key: &str, value: &str) -> Value {
    with(object, json!({"metadata": {"labels": {key: value}}}))
}

fn balanced(service: Value, ingress: Value) -> Value {
    with(service, json!({"spec": {"type": "LoadBalancer"}, "status": {"loadBalancer": {"ingress": ingress}}}))
}

fn slice(name: &str, service: &str, endpoints: Value) -> Value {
    let slice = json!({"kind": "EndpointSlice", "metadata": {"name": name}, "ports": [{"port": 8080}]});
    labelled(with(slice, json!({"endpoints": endpoints})), "kubernetes.io/service-name", service)
}

fn node(ip: &str, zone: &str) -> Value {
    let status = json!({"addresses": [{"type": "InternalIP", "address": ip}]});
    let node = json!({"kind": "Node", "metadata": {"name": "here"}, "status": status});
    labelled(node, "topology.kubernetes.io/zone", zone)
}

/// A ready endpoint on another node, changed by each of `words`.
fn endpoint(ip: &str, words: &str) -> Value {
    words.split_whitespace().fold(json!({"addresses": [ip], "nodeName": "there"}), |endpoint, word| {
        let patch = match word.split_once('=').unwrap_or((word, "")) {
            ("here", _) => json!({"nodeName": "here"}),
            ("nowhere", _) => json!({"nodeName": null}),
            ("unready", _) => json!({"conditions": {"ready": false}}),
            ("terminating", _) => json!({"conditions": {"terminating": true}}),
            ("draining", _) => json!({"conditions": {"ready": false, "terminating": true}}),
            ("stopped", _) => json!({"conditions": {"ready": false, "serving": false, "terminating": true}}),
            ("zone", name) => json!({"hints": {"forZones": [{"name": name}]}}),
            ("node", name) => json!({"hints": {"forNodes": [{"name": name}]}}),
            _ => panic!("unknown word {word}"),
        };
        with(endpoint, patch)
    })
}
