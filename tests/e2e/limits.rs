//! Drift, full maps and leaks.

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let watchful = [
        scenario!(damaged_maps_are_repaired_and_counted),
        scenario!(detached_programs_are_attached_again),
        scenario!(a_deleted_service_leaves_nothing_in_nftables),
    ];
    let cramped = [
        scenario!(a_service_with_too_many_backends_fails_alone),
        scenario!(a_service_with_no_room_for_its_frontends_fails_alone),
        scenario!(churn_leaks_nothing),
    ];
    let watchful = watchful.map(|scenario| scenario.flags("--check-interval 200ms"));
    let cramped =
        cramped.map(|scenario| scenario.flags("--max-frontends 64 --max-backends 100 --max-source-ranges 16"));
    let timed =
        [scenario!(closed_flows_make_room_with_no_agent).flags("--routing direct").flags("--max-tcp-flows 100")];
    let broken = [scenario!(a_deleted_services_health_port_closes_though_the_sync_fails).bare()];
    watchful
        .into_iter()
        .chain(cramped)
        .chain(timed)
        .chain(broken)
        .map(|scenario| scenario.once().shunt_only())
        .collect()
}

const REPAIRS: &str = "shunt_drift_repairs_total";

fn damaged_maps_are_repaired_and_counted(lab: &Lab) {
    let (web, agent) = (lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).create(), lab.proxy(&lab.n1));
    assert_eq!(agent.metric(REPAIRS), 0.0, "nothing has drifted yet");
    let whole = pins::programmed(&lab.n1, agent);
    for map in ["frontends", "backends"] {
        let (good, repairs) = (pins::entries(&lab.n1, map), agent.metric(REPAIRS));
        let (mut stray, value) = good.first_key_value().map(|(key, value)| (key.clone(), value)).unwrap();
        stray[1] = "0xee".into();
        agent.daemon().while_frozen(|| {
            pins::insert(&lab.n1, map, &stray, value);
            good.keys().step_by(2).for_each(|key| pins::delete(&lab.n1, map, key));
            let zeros = vec!["0x00".into(); value.len()];
            good.keys().skip(1).step_by(2).take(3).for_each(|key| pins::insert(&lab.n1, map, key, &zeros));
        });

        wait_until("the repairs to be counted", || agent.metric(REPAIRS) > repairs);
        // A repaired backend set may have a new id.
        wait_until(&format!("{map} to be repaired"), || pins::programmed(&lab.n1, agent) == whole);
        every_path(lab, &web).iter().for_each(|path| path.reaches(&["a1", "a2"]));
    }
}

fn detached_programs_are_attached_again(lab: &Lab) {
    let (web, agent) = (lab.service(&[&lab.a2]).load_balancer(&lab.n1).create(), lab.proxy(&lab.n1));
    let hooks = || lab.n1.run(&format!("bpftool cgroup show {}", lab.n1.cgroup_root().display())).lines().count();
    let (before, repairs) = (hooks(), agent.metric(REPAIRS));
    agent.daemon().while_frozen(|| {
        pins::detach_everything(&lab.n1);
        lab.outside.dial(web.node_port(&lab.n1, V4)).is_refused();
    });
    every_path(lab, &web).iter().for_each(|path| path.becomes("a2"));
    wait_eq("the socket hooks", before, hooks);
    wait_until("the repairs to be counted", || agent.metric(REPAIRS) > repairs);
}

fn a_deleted_service_leaves_nothing_in_nftables(lab: &Lab) {
    let counts = || (pins::elements(&lab.n1), pins::entries(&lab.n1, "backend_ids").len());
    lab.settle();
    // A clean start has nothing left to tidy.
    lab.proxy(&lab.n1).remove();
    lab.proxy(&lab.n1).restart();
    let before = counts();
    let draft = lab.service(&[&lab.a1, &lab.vm, &lab.a3]).load_balancer(&lab.n1);
    let web = draft.source_ranges(&["192.0.2.0/24"]).create();
    assert_ne!(counts(), before);
    web.delete();
    wait_eq("the elements and ids", before, counts);
}

fn a_deleted_services_health_port_closes_though_the_sync_fails(lab: &Lab) {
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    let local = || lab.service(&[&lab.a1]).load_balancer(&lab.n1).external_local().submit();
    let services = [local(), local()];
    let check = |service: &Service| lab.outside.http_status(service.health_port(&lab.n1, V4), "/");
    services.iter().for_each(|service| wait_eq("the health port", Some(200), || check(service)));
    pins::freeze(&lab.n1, "frontends");
    // The second goes when the agent no longer knows what the maps hold.
    for service in &services {
        let address = service.health_port(&lab.n1, V4);
        service.delete();
        agent.says("trying again");
        wait_eq("the closed port", None, || lab.outside.http_status(address, "/"));
    }
}

/// Endpoints at which nothing listens.
fn phantoms(first: u32, count: u32) -> impl Iterator<Item = Endpoint> {
    let base = Addresses::new("10.244.200.1", "fd00:10:244:200::1");
    (first..first + count).map(move |index| Endpoint::new("phantom", base.plus(index), Some("n3")))
}

fn a_service_with_too_many_backends_fails_alone(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let small = lab.service(&[&lab.a2]).create();
    let hog = lab.service(&[]).only(V4).protocols(&["TCP"]).endpoints(phantoms(0, 70)).create();
    let late = lab.service(&[]).only(V4).protocols(&["TCP"]).endpoints(phantoms(100, 40)).create();
    agent.says("--max-backends");
    agent.says(&late.name);
    assert_eq!(agent.metric("shunt_failed_services"), 1.0);

    small.set_backends(&[&lab.a3]);
    lab.client.reaches(small.cluster_ip(V4), &["a3"]);
    hog.delete();
    wait_eq("the failed Services", 0.0, || agent.metric("shunt_failed_services"));
    assert!(pins::entries(&lab.n1, "backends").len() >= 40, "the Service that did not fit is programmed now");
}

fn a_service_with_no_room_for_its_frontends_fails_alone(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let with_addresses = |pod: &Host, first: u32| {
        let ips: Vec<_> = (first..first + 35).map(|last| format!("203.0.113.{last}")).collect();
        lab.service(&[pod]).only(V4).protocols(&["TCP"]).spec("externalIPs", ips).create()
    };
    let (hog, _late) = (with_addresses(&lab.a2, 1), with_addresses(&lab.a3, 101));
    agent.says("--max-frontends");
    hog.set_backends(&[&lab.b2]);
    assert_eq!(lab.client.dial(hog.cluster_ip(V4)).outcome(), "b2");
    hog.delete();
    (101..136).for_each(|last| lab.client.dial(([203, 0, 113, last], SERVICE_PORT).into()).becomes("a3"));
}

fn churn_leaks_nothing(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    lab.settle();
    let entries = || ["frontends", "backends"].map(|map| pins::entries(&lab.n1, map).len());
    let (before, complaints) = (entries(), agent.log().matches("--max-").count());
    // Each round writes 16 frontends, 40 backends and 4 source ranges: in all, over ten times each map's capacity.
    for round in 0..45 {
        let range = format!("172.20.{round}.0/24");
        let draft = lab.service(&[]).load_balancer(&lab.n1).source_ranges(&[&range, "172.21.0.0/16"]);
        let service = draft.endpoints(phantoms(10 * round, 5)).create();
        service.change(|service| service.endpoints(phantoms(10 * round + 5, 5)));
        service.delete();
    }
    let last = lab.service(&[&lab.a2]).load_balancer(&lab.n1).source_ranges(&["198.51.100.0/24"]).create();
    lab.outside.reaches(last.load_balancer(V4), &["a2"]);
    last.delete();
    lab.settle();
    wait_until("the maps to shrink to their old size", || entries().iter().zip(before).all(|(&now, then)| now <= then));
    assert_eq!(agent.log().matches("--max-").count(), complaints, "a map filled up");
}

fn closed_flows_make_room_with_no_agent(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    let dial = lab.outside.dial(web.node_port(&lab.n1, V4));
    let idle = dial.tcp();
    lab.proxy(&lab.n1).kill();
    (0..1000).for_each(|_| dial.tcp().abort());
    // Two entries for each flow.
    let entries = pins::entries(&lab.n1, "conntrack").len();
    assert!(entries <= 2 * 110, "{entries} entries");
    idle.echo(100);
}
