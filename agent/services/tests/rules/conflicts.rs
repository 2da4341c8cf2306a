//! Two Services that claim one address.

use serde_json::{Value, json};

use crate::{PROXY_NAME, balanced, frontends, labelled, names, replace, service, view, with};

const SHARED: &str = "198.51.100.1";

fn created(service: Value, year: u32) -> Value {
    with(service, json!({"metadata": {"creationTimestamp": format!("{year}-01-01T00:00:00Z")}}))
}

#[test]
fn kind_then_age_then_name_decides_and_the_loser_regains_the_address() {
    let own = |name: &str| service(name, json!({"clusterIP": format!("10.96.0.{}", name.as_bytes()[0])}));
    let cluster_ip = |name| service(name, json!({"clusterIP": SHARED}));
    let balancer = |name| balanced(own(name), json!([{"ip": SHARED}]));
    let external = |name| with(own(name), json!({"spec": {"externalIPs": [SHARED]}}));
    for (winner, loser) in [
        (created(cluster_ip("b"), 2025), created(external("a"), 2020)),
        (created(cluster_ip("b"), 2025), created(balancer("a"), 2020)),
        (created(balancer("b"), 2025), created(external("a"), 2020)),
        (created(external("b"), 2020), created(external("a"), 2025)),
        (created(external("b"), 2025), external("a")),
        (external("a"), external("b")),
    ] {
        let name = |service: &Value| service["metadata"]["name"].as_str().unwrap().to_owned();
        let holds = |view: &_, service| frontends(view, &name(service)).iter().any(|one| one.contains(SHARED));
        let mut view = view(std::slice::from_ref(&loser));
        assert_eq!(names(&replace(&mut view, &[loser.clone(), winner.clone()])), ["a", "b"]);
        assert!(holds(&view, &winner) && !holds(&view, &loser), "{winner} against {loser}");
        assert_eq!(names(&replace(&mut view, std::slice::from_ref(&loser))), ["a", "b"]);
        assert!(holds(&view, &loser));
    }
}

#[test]
fn other_ports_and_protocols_of_an_address_are_free() {
    let sharing = |name, ip, port| {
        service(name, json!({"type": "NodePort", "clusterIP": ip, "externalIPs": [SHARED], "ports": [port]}))
    };
    let view = view(&[
        sharing("a", "10.96.0.1", json!({"port": 80, "nodePort": 30080})),
        sharing("b", "10.96.0.2", json!({"port": 81, "nodePort": 30080})),
        sharing("c", "10.96.0.3", json!({"port": 80, "nodePort": 30080, "protocol": "UDP"})),
    ]);
    assert_eq!(frontends(&view, "b"), ["ClusterIp 10.96.0.2:81", "ExternalIp 198.51.100.1:81"]);
    assert_eq!(
        frontends(&view, "c"),
        ["ClusterIp 10.96.0.3:80", "ExternalIp 198.51.100.1:80", "NodePort 0.0.0.0:30080"]
    );
}

#[test]
fn another_proxys_cluster_ip_cannot_be_taken() {
    let theirs = labelled(service("theirs", json!({"clusterIP": SHARED})), PROXY_NAME, "x");
    let ours = service("ours", json!({"externalIPs": [SHARED]}));
    let mut view = view(std::slice::from_ref(&ours));
    assert_eq!(names(&replace(&mut view, &[ours, theirs])), ["ours"]);
    assert_eq!(frontends(&view, "ours"), ["ClusterIp 10.96.0.1:80"]);
}
