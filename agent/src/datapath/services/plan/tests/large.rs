//! Services with many ports.

use serde_json::json;
use shunt_services::{NodeView, ServiceName};

use super::{FakeMaps, Plan, desired, fresh, plan, roomy, sync_all, view};
use crate::datapath::sizes::Sizes;

/// A Maglev Service whose port number `n` leads to `target(n)`.
fn manifests(ports: u16, target: fn(u16) -> u16, endpoints: std::ops::Range<u32>) -> String {
    let named = |number: &dyn Fn(u16) -> u16| {
        Vec::from_iter((1..=ports).map(|n| json!({"name": format!("p{n}"), "port": number(n)})))
    };
    let endpoints = endpoints.map(|n| json!({"addresses": [format!("10.244.{}.{}", n / 250, 1 + n % 250)]}));
    let service = json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"name": "big", "annotations": {"shunt.dev/algorithm": "maglev"}},
        "spec": {"clusterIP": "10.96.0.1", "ports": named(&|n| n)},
    });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "big", "labels": {"kubernetes.io/service-name": "big"}},
        "ports": named(&target), "endpoints": Vec::from_iter(endpoints),
    });
    json!({"apiVersion": "v1", "kind": "List", "items": [service, slice]}).to_string()
}

fn big() -> ServiceName {
    ServiceName::new("default", "big")
}

fn shared(endpoints: std::ops::Range<u32>) -> NodeView {
    view(&manifests(100, |_| 8080, endpoints))
}

#[test]
fn ports_with_the_same_endpoints_share_one_table() {
    let mut maps = FakeMaps::default();
    let (mut planner, _) = sync_all(&mut maps, &shared(0..300), roomy());
    assert_eq!((maps.frontends.len(), maps.backends.len(), maps.pages.len()), (100, 300, 1024));

    let change = plan(&mut planner, &shared(1..300), [&big()]);
    change.apply(&mut maps).unwrap();
    // Each port's frontend and lost member, and the new table in place of the old.
    assert_eq!(change.len(), 2 * 100 + (299 + 1024) + (300 + 1024));
    assert_eq!(sync_all(&mut maps, &shared(1..300), roomy()).1, 0);
}

#[test]
fn ports_beyond_a_services_share_of_table_memory_are_served_without_a_table() {
    let (mut maps, view) = (FakeMaps::default(), view(&manifests(20, |n| n, 0..5)));
    let (planner, _) = sync_all(&mut maps, &view, Sizes { table_memory: 8, ..roomy() });
    assert_eq!(planner.failed()[&big()], "--max-table-memory");
    assert_eq!((planner.table_kibibytes(), maps.pages.len()), (1024, 1024));
    assert_eq!(maps.reach().values().filter(|[inside, _]| inside.len() == 5).count(), 20);
}

#[test]
fn a_service_over_the_limit_is_refused_before_it_is_planned() {
    let (mut planner, _) = sync_all(&mut FakeMaps::default(), &view(""), Sizes { backends: 29_999, ..roomy() });
    let refused = plan(&mut planner, &shared(0..300), [&big()]);
    assert_eq!((refused.effort, refused.len(), planner.failed()[&big()]), (0, 0, "--max-backends"));
}

#[test]
fn a_large_change_goes_in_steps_and_may_be_overtaken_at_any_of_them() {
    let views = [shared(0..10), view(&manifests(60, |n| 8080 + n % 2, 5..20)), view(""), shared(3..12)];
    let mut maps = FakeMaps::default();
    let (mut planner, _) = sync_all(&mut maps, &views[0], roomy());
    for (view, most_steps) in views[1..].iter().zip([3, 2, usize::MAX]) {
        let mut job = planner.begin(&big(), desired(view, &big()));
        let steps = (0..most_steps).take_while(|_| {
            let mut step = Plan::default();
            let is_done = planner.advance(&mut step, &mut job, 200);
            step.apply(&mut maps).unwrap();
            // No frontend names a slot or a page that is gone.
            maps.reach();
            !is_done
        });
        assert!(steps.count() >= 2);
    }
    assert_eq!(maps.dump(), fresh(&views[3]).dump());
    assert!(planner.agrees_with(&maps).unwrap());
}
