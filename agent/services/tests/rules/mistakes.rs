//! What an API server would refuse is refused in a file too, unless the file is a dump from a newer cluster.

use serde_json::json;
use shunt_services::NodeView;

use crate::{frontends, get, options, refusal, service, view, with};

const WRITTEN: &str = "\
kind: Service
metadata:
  name: web
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.1
  loadBalancerSourceRanges: [10.0.0.0/8]
  ports:
  - port: 80
    nodePort: 30080
---
kind: EndpointSlice
metadata:
  name: web-1
  labels: {kubernetes.io/service-name: web}
ports: [{port: 8080}]
endpoints:
- addresses: [10.0.0.1]
  conditions: {ready: no}
  hints: {forZones: [{name: a}]}
";

/// The same lines, as a cluster gives them.
fn dumped(text: &str) -> String {
    text.replace("  name: web\n", "  name: web\n  uid: 1-2\n")
        .replace("  name: web-1", "  resourceVersion: '7'\n  name: web-1")
}

#[test]
fn a_mistake_is_refused_with_its_line_and_field() {
    let ranges = "loadBalancerSourceRanges";
    for (right, wrong, expected) in [
        (ranges, "loadbalancerSourceRanges", "7: spec.loadbalancerSourceRanges: unknown field; did you mean `loadB"),
        (ranges, "allowedRanges", "7: spec.allowedRanges: unknown field; expected one of allocateLoad"),
        (ranges, "podCIDRs", "7: spec.podCIDRs: unknown field"),
        ("  ports:\n", "ports:\n", "8: ports: unknown field"),
        ("nodePort", "node_port", "10: spec.ports[0].node_port: unknown field; did you mean `nodePort`?"),
        ("  labels", "  lables", "15: metadata.lables: unknown field; did you mean `labels`?"),
        ("ready", "raedy", "19: endpoints[0].conditions.raedy: unknown field; did you mean `ready`?"),
        ("  hints", "  \"a\\nb\"", "17: endpoints[0].a\\nb: unknown field"),
        ("ready: no", "ready: maybe", "19: endpoints[0].conditions.ready: invalid type: string \"maybe\""),
        (
            "[10.0.0.0/8]",
            "\n  - 10.0.0.0/8\n  - 10.0.0.1",
            "9: spec.loadBalancerSourceRanges[1]: \"10.0.0.1\" is not a",
        ),
        ("type: LoadBalancer", "type: Loadbalancer", "5: spec.type: \"Loadbalancer\" is none of ClusterIP, NodePort"),
        ("type: LoadBalancer", "", "10: spec.ports[0].nodePort: it needs `type: NodePort` or `type: LoadBalancer`"),
        ("type: LoadBalancer", "type: ClusterIP", "10: spec.ports[0].nodePort: it needs `type: NodePort`"),
        ("type: LoadBalancer", "type: NodePort", "7: spec.loadBalancerSourceRanges: it needs `type: LoadBalancer`"),
        ("  clusterIP", "  healthCheckNodePort: 31000\n  clusterIP", "6: spec.healthCheckNodePort: it needs `type: "),
        ("- port: 80", "- targetPort: 80", "8: spec.ports[0].port: a port number from 1 to 65535 is required"),
        ("  ports:\n", "  clusterIPs: [10.96.0.2]\n  ports:\n", "8: spec.clusterIPs: a Service has one ClusterIP in"),
        ("{port: 8080}", "{port: 8080}, {port: 8443}", "16: ports[1]: an earlier port has the same name"),
        ("kind: EndpointSlice", "kind: Endpoint", "12: this object needs `apiVersion: v1` and `kind: Endpoints`"),
    ] {
        let error = refusal(&WRITTEN.replace(right, wrong));
        assert!(error.starts_with(&format!("manifests:{expected}")), "{wrong:?} gave {error}");
    }
}

#[test]
fn json_tells_the_line_of_the_field_too() {
    let text = format!("{:#}", json!({"kind": "List", "items": [service("web", json!({"clusterIp": "10.96.0.2"}))]}));
    let line = 1 + text.lines().position(|line| line.contains("clusterIp")).unwrap();
    assert_eq!(refusal(&text), format!("manifests:{line}: spec.clusterIp: unknown field; did you mean `clusterIP`?"));
}

#[test]
fn a_dump_from_a_newer_cluster_loads() {
    let expected = get(&NodeView::from_manifests(WRITTEN, &options()).unwrap(), "web");
    assert!(!expected.ports[0].endpoints[0].ready);
    for (old, new) in [
        ("  ports:\n", "  trafficShaping: {rate: 3}\n  ports:\n"),
        ("  ports:\n", "  externalNames: [a]\n  ports:\n"),
        ("forZones", "forCores: [], forZones"),
        ("  ports:\n", "  sessionAffinity: Cookie\n  ports:\n  - {name: q, port: 443, protocol: QUIC}\n"),
        ("type: LoadBalancer", "type: Gateway"),
    ] {
        let text = WRITTEN.replacen(old, new, 1);
        assert!(NodeView::from_manifests(&text, &options()).is_err(), "{text}");
        assert_eq!(get(&NodeView::from_manifests(&dumped(&text), &options()).unwrap(), "web"), expected, "{text}");
    }
}

#[test]
fn a_slip_in_an_edited_dump_is_still_refused() {
    for wrong in ["loadbalancerSourceRanges", "loadBalancerSourceRange", "loadBalancerSoruceRanges"] {
        let error = refusal(&dumped(&WRITTEN.replace("loadBalancerSourceRanges", wrong)));
        assert_eq!(
            error,
            format!("manifests:8: spec.{wrong}: unknown field; did you mean `loadBalancerSourceRanges`?")
        );
    }
}

#[test]
fn an_empty_ip_mode_is_the_default() {
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.1", "ipMode": ""}]}}});
    let view = view(&[with(service("web", json!({"type": "LoadBalancer"})), status)]);
    assert_eq!(frontends(&view, "web"), ["ClusterIp 10.96.0.1:80", "LoadBalancer 203.0.113.1:80"]);
}

#[test]
fn names_that_look_like_other_things_stay_as_written() {
    let text = "kind: Service\nmetadata: {name: 007, namespace: no}\nspec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}";
    let view = NodeView::from_manifests(text, &options()).unwrap();
    assert_eq!(Vec::from_iter(view.service_names().map(|name| name.as_str())), ["no/007"]);
}
