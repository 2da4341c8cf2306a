//! Ports that share their endpoints, and Services that are large on purpose.

use std::sync::Arc;

use serde_json::{Value, json};
use shunt_services::{NodeView, Outline, ServiceName};

use crate::{balanced, endpoint, get, replace, service, slice, view, with};

fn outline(view: &NodeView) -> Outline {
    view.outline(&ServiceName::new("default", "web")).unwrap()
}

fn ports(numbers: &[(&str, u16)]) -> Value {
    numbers.iter().map(|(name, number)| json!({"name": name, "port": number})).collect()
}

fn backends(name: &str, ip: &str, numbers: &[(&str, u16)]) -> Value {
    with(slice(name, "web", json!([endpoint(ip, "")])), json!({"ports": ports(numbers)}))
}

fn address(number: u16) -> String {
    format!("10.245.{}.{}", number >> 8, number & 255)
}

#[test]
fn ports_share_a_group_when_the_same_slices_serve_them() {
    let wanted = ports(&[("a", 1), ("b", 2), ("renumbered", 3), ("partial", 4), ("none", 5), ("nor-this", 6)]);
    let view = view(&[
        service("web", json!({"ports": wanted})),
        backends("old", "10.0.0.1", &[("a", 81), ("b", 82), ("renumbered", 83)]),
        backends("new", "10.0.0.2", &[("a", 81), ("b", 82), ("renumbered", 93), ("partial", 84)]),
    ]);
    let web = outline(&view);
    let found: Vec<_> = web.ports.iter().map(|port| (port.group, port.target_port)).collect();
    assert_eq!(found, [(0, Some(81)), (0, Some(82)), (1, None), (2, Some(84)), (3, None), (3, None)]);
    assert_eq!(Vec::from_iter(web.groups.iter().map(|group| group.size())), [2, 2, 1, 0]);

    let addresses = |port: &shunt_services::ServicePort| {
        Vec::from_iter(port.endpoints.iter().map(|one| one.address.to_string())).join(" ")
    };
    assert_eq!(
        Vec::from_iter(get(&view, "web").ports.iter().map(addresses)),
        ["10.0.0.1:81 10.0.0.2:81", "10.0.0.1:82 10.0.0.2:82", "10.0.0.1:83 10.0.0.2:93", "10.0.0.2:84", "", ""]
    );
}

#[test]
fn a_group_stays_equal_until_its_own_slices_change() {
    let objects = |ip| {
        let web = service("web", json!({"ports": ports(&[("a", 1), ("b", 2)])}));
        [web, backends("steady", "10.0.0.1", &[("a", 81)]), backends("moving", ip, &[("b", 82)])]
    };
    let mut view = view(&objects("10.0.0.2"));
    let before = outline(&view).groups;
    replace(&mut view, &objects("10.0.0.3"));
    let after = outline(&view).groups;
    assert_eq!([before[0] == after[0], before[1] == after[1]], [true, false]);
    assert_eq!(before[1].endpoints()[0].address.ip().to_string(), "10.0.0.2");
}

#[test]
fn thousands_of_ports_hold_their_endpoints_and_ranges_once() {
    let many: Value = (1..=2000).map(|number| json!({"name": format!("p{number}"), "port": number})).collect();
    let ranges: Vec<_> = (0..2000).map(|number| address(number) + "/32").collect();
    let endpoints = (0..2000).map(|number| endpoint(&address(number), "here")).collect();
    let spec = json!({"ports": many, "loadBalancerSourceRanges": ranges,
        "externalTrafficPolicy": "Local", "healthCheckNodePort": 31000});
    let web = outline(&view(&[
        balanced(service("web", spec), json!([{"ip": "203.0.113.1"}])),
        with(slice("web-1", "web", endpoints), json!({"ports": many})),
    ]));
    assert_eq!((web.ports.len(), web.groups.len(), web.groups[0].endpoints().len()), (2000, 1, 2000));
    assert!(web.ports.iter().all(|port| Arc::ptr_eq(&port.source_ranges, &web.ports[0].source_ranges)));
    assert_eq!((web.ports[0].source_ranges.len(), web.health_check.unwrap().local_endpoints), (2000, 2000));
    assert_eq!(web.expanded_size(), 2000 * (2000 + 2000));
}

#[test]
fn external_addresses_beyond_the_limit_are_left_out() {
    let many: Value = (1..=1000).map(|number| json!({"name": format!("p{number}"), "port": number})).collect();
    let external: Vec<_> = (1..=5000).map(address).collect();
    let web = outline(&view(&[service("web", json!({"ports": many, "externalIPs": external}))]));
    let ips: Vec<_> = web.ports[999].frontends.iter().map(|frontend| frontend.address.ip().to_string()).collect();
    assert_eq!(ips, [&["10.96.0.1".to_owned()], &external[..100]].concat());
}
