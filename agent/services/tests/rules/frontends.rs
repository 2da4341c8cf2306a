//! Which Services are served, where, and with which settings.

use std::time::Duration;

use serde_json::{Value, json};
use shunt_services::{HealthCheck, ServiceName};

use crate::{
    PROXY_NAME, balanced, endpoint, frontends, get, labelled, names, node, options, replace, service, slice, view,
    view_with, with,
};

#[test]
fn frontends_need_a_cluster_ip_of_their_family() {
    let spec = json!({"externalIPs": ["198.51.100.1", "2001:db8::2", "203.0.113.1", "0.0.0.0"],
        "ports": [{"port": 80, "nodePort": 30080}]});
    let ingress = json!([{"ip": "203.0.113.1"}, {"ip": "203.0.113.2", "ipMode": "Proxy"},
        {"hostname": "lb.example"}, {"ip": "2001:db8::1", "ipMode": "VIP"}]);
    let single = balanced(service("web", spec), ingress);
    let v4 = [
        "ClusterIp 10.96.0.1:80",
        "LoadBalancer 203.0.113.1:80",
        "ExternalIp 198.51.100.1:80",
        "NodePort 0.0.0.0:30080",
    ];
    let v6 = [
        "ClusterIp [fd00::1]:80",
        "LoadBalancer [2001:db8::1]:80",
        "ExternalIp [2001:db8::2]:80",
        "NodePort [::]:30080",
    ];
    let dual = with(single.clone(), json!({"spec": {"clusterIPs": ["10.96.0.1", "fd00::1"]}}));
    assert_eq!(frontends(&view(&[single]), "web"), v4);
    assert_eq!(frontends(&view(&[dual]), "web"), [v4, v6].concat());
}

#[test]
fn a_port_written_twice_has_one_frontend() {
    let ports =
        json!([{"name": "a", "port": 80}, {"name": "b", "port": 80}, {"name": "c", "port": 80, "protocol": "UDP"}]);
    let web = get(&view(&[service("web", json!({"ports": ports}))]), "web");
    assert_eq!(web.ports.iter().map(|port| port.frontends.len()).collect::<Vec<_>>(), [1, 0, 1]);
}

#[test]
fn services_that_are_left_out() {
    let mut options = options();
    options.excluded.insert(ServiceName::new("default", "excluded"));
    let objects = [
        service("headless", json!({"clusterIP": "None", "clusterIPs": ["None"]})),
        labelled(service("labelled-headless", json!({})), "service.kubernetes.io/headless", ""),
        service("unassigned", json!({"clusterIP": ""})),
        service("alias", json!({"type": "ExternalName"})),
        service("excluded", json!({})),
        labelled(service("blank", json!({})), PROXY_NAME, ""),
        labelled(service("theirs", json!({})), PROXY_NAME, "other"),
        slice("orphan-1", "orphan", json!([])),
        service("plain", json!({})),
    ];
    let served =
        |options| view_with(options, &objects).service_names().map(|name| name.name().to_owned()).collect::<Vec<_>>();
    let mut named = options.clone();
    named.proxy_name = Some("other".to_owned());
    assert_eq!(served(&options), ["plain"]);
    assert_eq!(served(&named), ["theirs"]);
}

#[test]
fn the_proxy_name_label_toggles_live() {
    let (web, backends) = (service("web", json!({})), slice("web-1", "web", json!([endpoint("10.0.0.1", "")])));
    let mut view = view(&[web.clone(), backends.clone()]);
    let before = get(&view, "web");
    assert_eq!(names(&replace(&mut view, &[labelled(web.clone(), PROXY_NAME, "other"), backends.clone()])), ["web"]);
    assert!(!view.has_service(&before.name));
    assert_eq!(names(&replace(&mut view, &[web, backends])), ["web"]);
    assert_eq!(get(&view, "web"), before);
}

#[test]
fn a_change_of_no_account_gives_no_delta() {
    let (a, b) = (endpoint("10.0.0.1", ""), endpoint("10.0.0.2", ""));
    let mut view = view(&[service("web", json!({})), slice("web-1", "web", json!([a, b])), node("192.0.2.1", "a")]);
    let noise = json!({"metadata": {"resourceVersion": "9", "labels": {"team": "x"}, "annotations": {"note": "y"}}});
    let same = [
        service("web", json!({"selector": {"app": "web"}})),
        slice("web-1", "web", json!([b, a])),
        node("192.0.2.1", "a"),
    ];
    let mut objects = same.map(|object| with(object, noise.clone())).to_vec();
    objects.extend([slice("orphan-1", "orphan", json!([a])), service("headless", json!({"clusterIP": "None"}))]);
    assert_eq!(replace(&mut view, &objects), Default::default());
}

#[test]
fn source_ranges() {
    let table: &[(&[&str], &[&str], &[&str])] = &[
        (&[], &[], &[]),
        (&[" 10.1.2.3/8 ", "10.0.0.0/8"], &["10.0.0.0/8"], &[]),
        (&["10.0.0.0/8", "0.0.0.0/0", "fd00::/8"], &[], &["fd00::/8"]),
        (&["192.0.2.0/24", "fd00::/8"], &["192.0.2.0/24", "203.0.113.1/32"], &["fd00::/8"]),
    ];
    for &(written, v4, v6) in table {
        let spec = json!({"clusterIPs": ["10.96.0.1", "fd00::1"], "externalIPs": ["198.51.100.1"],
            "loadBalancerSourceRanges": written});
        let web = balanced(service("web", spec), json!([{"ip": "203.0.113.1"}, {"ip": "2001:db8::1"}]));
        let ports = get(&view(&[web, node("192.0.2.1", "a")]), "web").ports;
        let found: Vec<Vec<_>> =
            ports.iter().map(|port| port.source_ranges.iter().map(ToString::to_string).collect()).collect();
        assert_eq!(found, [v4, v6], "{written:?}");
    }
}

#[test]
fn affinity() {
    let config = json!({"clientIP": {"timeoutSeconds": 5}});
    for (spec, seconds) in [
        (json!({"sessionAffinity": "None", "sessionAffinityConfig": config}), None),
        (json!({"sessionAffinity": "ClientIP"}), Some(10_800)),
        (json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": config}), Some(5)),
    ] {
        assert_eq!(get(&view(&[service("web", spec)]), "web").affinity, seconds.map(Duration::from_secs));
    }
}

#[test]
fn only_annotations_under_the_prefix_are_kept() {
    let annotations = json!({"metadata": {"annotations": {"shunt.dev/algorithm": "maglev", "other": "x"}}});
    let web = get(&view(&[with(service("web", json!({})), annotations)]), "web");
    assert_eq!(web.annotations, [("shunt.dev/algorithm".to_owned(), "maglev".to_owned())].into());
}

#[test]
fn the_health_check_counts_local_ready_pods_once() {
    let check = |policy: &str| {
        let ports = json!([{"name": "a", "port": 80}, {"name": "b", "port": 81}]);
        let spec = json!({"clusterIPs": ["10.96.0.1", "fd00::1"], "ports": ports,
            "externalTrafficPolicy": policy, "healthCheckNodePort": (policy == "Local").then_some(31000)});
        let backends = |name, prefix: &str| {
            let words = ["here", "here", "here draining", ""].iter().zip(1..);
            let endpoints: Value = words.map(|(words, last)| endpoint(&format!("{prefix}{last}"), words)).collect();
            with(slice(name, "web", endpoints), json!({"ports": ports}))
        };
        let objects =
            [balanced(service("web", spec), json!([])), backends("v4", "10.0.0."), backends("v6", "fd00:1::")];
        get(&view(&objects), "web").health_check
    };
    assert_eq!(check("Local"), Some(HealthCheck { port: 31000, local_endpoints: 2 }));
    assert_eq!(check("Cluster"), None);
}

#[test]
fn a_mesh_is_detected_by_any_proxy() {
    let plain = || service("control", json!({}));
    let mut options = options();
    options.proxy_name = Some("shunt".to_owned());
    for control_plane in [
        service("istiod", json!({})),
        service("linkerd-dst", json!({})),
        service("kuma-control-plane", json!({})),
        service("consul-connect-injector", json!({})),
        labelled(plain(), "app", "istiod"),
        labelled(plain(), "istio", "pilot"),
        labelled(plain(), "linkerd.io/control-plane-component", "destination"),
    ] {
        let mut view = view_with(&options, &[labelled(plain(), "istio", "ingressgateway")]);
        assert!(!view.mesh_detected());
        assert!(
            replace(&mut view, std::slice::from_ref(&control_plane)).mesh && view.mesh_detected(),
            "{control_plane}"
        );
        assert!(replace(&mut view, &[]).mesh && !view.mesh_detected());
    }
}

#[test]
fn a_control_plane_counts_only_in_the_mesh_namespaces() {
    let mut options = options();
    options.mesh_namespaces = Some(["istio-system".to_owned()].into());
    for (namespace, counts) in [("tenant", false), ("istio-system", true)] {
        let istiod = with(service("istiod", json!({})), json!({"metadata": {"namespace": namespace}}));
        assert_eq!(view_with(&options, &[istiod]).mesh_detected(), counts, "{namespace}");
    }
}

#[test]
fn external_ips_can_be_limited_to_ranges() {
    let web = service("web", json!({"externalIPs": ["198.51.100.1", "192.0.2.9", "203.0.113.1"]}));
    let objects = [balanced(web, json!([{"ip": "203.0.113.1"}]))];
    let served = |ranges: &[&str]| {
        let mut options = options();
        options.external_ips = Some(ranges.iter().map(|range| range.parse().unwrap()).collect());
        frontends(&view_with(&options, &objects), "web")
    };
    let always = ["ClusterIp 10.96.0.1:80", "LoadBalancer 203.0.113.1:80"];
    assert_eq!(served(&[]), always);
    assert_eq!(served(&["192.0.2.0/24"]), [always[0], always[1], "ExternalIp 192.0.2.9:80"]);
}
