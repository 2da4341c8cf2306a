//! What a Service and its slices say, followed all the way to the traffic.

use std::{collections::BTreeSet, io::ErrorKind, net::SocketAddr, time::Duration};

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(terminating_endpoints_are_the_last_resort),
        scenario!(internal_policy_local_stays_on_the_node),
        scenario!(hints_prefer_the_node_then_the_zone),
        scenario!(each_slice_has_its_own_target_port),
        scenario!(ports_and_protocols_come_and_go),
        scenario!(a_service_changes_its_type),
        scenario!(a_single_stack_service_has_one_family),
        scenario!(a_proxy_mode_address_is_not_served),
        scenario!(the_proxy_name_label_takes_a_service_away),
        scenario!(the_headless_label_takes_a_service_away),
        scenario!(the_gate_turns_external_ips_off)
            .config(json!({"featureGates": {"AllowServiceExternalIPs": false}}))
            .shunt_only(),
        scenario!(external_ips_are_limited_to_ranges).flags("--external-ips 203.0.113.64/28").shunt_only(),
        scenario!(affinity_holds_across_frontends_until_the_backend_goes),
        scenario!(affinity_holds_when_a_firewall_rule_comes).shunt_only().once().also_in_the_long_vm_run(),
        scenario!(affinity_ends_after_its_timeout),
        scenario!(a_contested_address_has_one_winner_everywhere).shunt_only(),
        scenario!(backends_are_swapped_without_a_gap),
        scenario!(an_excluded_service_is_left_alone).flags("--exclude-service default/excluded").shunt_only(),
    ];
    all.map(Scenario::once).into()
}

fn terminating_endpoints_are_the_last_resort(lab: &Lab) {
    let leaving = lab.a2.endpoint().terminating();
    let web = lab.service(&[&leaving, &lab.a3, &lab.b2.endpoint().unready()]).load_balancer(&lab.n1).create();
    let paths = every_path(lab, &web);
    paths.iter().for_each(|path| path.reaches(&["a3"]));

    web.set_backends(&[&leaving, &lab.b2.endpoint().unready()]);
    paths.iter().for_each(|path| path.reaches(&["a2"]));

    let old: Vec<_> = paths.iter().map(|path| path.tcp()).collect();
    web.set_backends(&[&lab.a3]);
    old.iter().for_each(|stream| stream.echo(100));
    web.delete();
    lab.settle();
    old.iter().for_each(|stream| stream.echo(100));
}

fn internal_policy_local_stays_on_the_node(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2]).node_port().internal_local().create();
    for family in FAMILIES {
        [&lab.client, &lab.vm, &lab.n1].iter().for_each(|client| client.reaches(web.cluster_ip(family), &["a1"]));
        assert_unanswered(lab.a3.dial(web.cluster_ip(family)));
        lab.outside.reaches(web.node_port(&lab.n3, family), &["a1", "a2"]);
    }
    web.set_backends(&[&lab.a1.endpoint().terminating(), &lab.a2]);
    lab.client.reaches(web.cluster_ip(V4), &["a1"]);
    web.set_backends(&[&lab.a2]);
    assert_eq!(lab.vm.dial(web.cluster_ip(V4)).outcome(), Outcome::Dropped);
}

fn hints_prefer_the_node_then_the_zone(lab: &Lab) {
    let [a1, a2, b2] = [&lab.a1, &lab.a2, &lab.b2].map(Backend::endpoint);
    let web = lab.service(&[&a2.clone().for_zone("zone-1"), &b2.clone().for_zone("zone-2")]).create();
    lab.client.reaches(web.cluster_ip(V4), &["a2"]);
    lab.a3.reaches(web.cluster_ip(V4), &["a2", "b2"]);

    web.set_backends(&[&a2.clone().for_zone("zone-1"), &b2]);
    lab.client.reaches(web.cluster_ip(V6), &["a2", "b2"]);

    web.set_backends(&[&a1.for_zone("zone-1").for_node("n1"), &a2.for_zone("zone-1").for_node("n2")]);
    lab.vm.reaches(web.cluster_ip(V6), &["a1"]);
}

fn each_slice_has_its_own_target_port(lab: &Lab) {
    let _other_port = lab.a3.serve_as("a3:9090", 9090);
    let web = lab.service(&[&lab.a2]).only(V4).create();
    let second = web.draft().backends(&[&lab.a3]).target_port(9090).objects().remove(0);
    let duplicate = web.draft().objects().remove(0);
    for (name, mut slice) in [("second", second), ("duplicate", duplicate)] {
        slice["metadata"]["name"] = format!("{}-{name}", web.name).into();
        lab.store.put(&slice);
    }
    lab.settle();
    [&lab.client, &lab.vm].iter().for_each(|client| client.reaches(web.cluster_ip(V4), &["a2", "a3:9090"]));
}

fn ports_and_protocols_come_and_go(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).protocols(&["UDP"]).create();
    let old = lab.client.dial(web.cluster_ip(V4));
    assert_eq!(old.udp().ask().backend, "a2");
    assert_unanswered(old);

    web.change(|web| web.protocols(&["TCP", "UDP"]));
    old.reaches(&["a2"]);

    web.change(|web| web.port(443));
    lab.client.reaches(web.cluster_ip(V4), &["a2"]);
    assert_unanswered(old);

    web.delete();
    lab.settle();
    assert_unanswered(lab.client.dial(web.cluster_ip(V4)));
    let reborn = web.draft().backends(&[&lab.a3]).create();
    lab.client.reaches(reborn.cluster_ip(V4), &["a3"]);
}

fn a_service_changes_its_type(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    let from_outside = lab.outside.dial(web.node_port(&lab.n1, V4));
    from_outside.is_refused();
    web.change(Draft::node_port);
    from_outside.reaches(&["a2"]);

    let mut alias = web.draft().objects().pop().unwrap();
    alias["spec"] = json!({"type": "ExternalName", "externalName": "example.com"});
    lab.store.put(&alias);
    lab.settle();
    from_outside.is_refused();
    assert_unanswered(lab.client.dial(web.cluster_ip(V4)));
}

fn a_single_stack_service_has_one_family(lab: &Lab) {
    for (family, other) in [(V4, V6), (V6, V4)] {
        let web = lab.service(&[&lab.a2]).only(family).node_port().create();
        lab.outside.reaches(web.node_port(&lab.n1, family), &["a2"]);
        lab.outside.dial(web.node_port(&lab.n1, other)).is_refused();
    }
}

fn a_proxy_mode_address_is_not_served(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.outside).ip_mode("Proxy").submit();
    let address = web.load_balancer(V4);
    let _owned = lab.outside.temporarily(
        &format!("ip addr add {} dev lo", address.ip()),
        &format!("ip addr del {}/32 dev lo", address.ip()),
    );
    let _balancer = lab.outside.serve_at("balancer", &[address]);
    lab.settle();
    [&lab.client, &lab.vm].iter().for_each(|client| client.reaches(address, &["balancer"]));
    web.change(|web| web.ip_mode("VIP"));
    [&lab.client, &lab.vm].iter().for_each(|client| client.reaches(address, &["a2"]));
}

fn the_proxy_name_label_takes_a_service_away(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    let from_outside = lab.outside.dial(web.node_port(&lab.n1, V4));
    web.change(|web| web.proxy_name(Some("other")));
    from_outside.is_refused();
    assert_unanswered(lab.client.dial(web.cluster_ip(V4)));
    web.change(|web| web.proxy_name(None));
    from_outside.reaches(&["a2"]);
}

fn the_headless_label_takes_a_service_away(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    let (plain, from_outside) = (web.draft(), lab.outside.dial(web.node_port(&lab.n1, V4)));
    web.change(|web| web.label("service.kubernetes.io/headless", ""));
    from_outside.is_refused();
    assert_unanswered(lab.client.dial(web.cluster_ip(V4)));
    web.change(|_| plain);
    from_outside.reaches(&["a2"]);
}

fn the_gate_turns_external_ips_off(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    for client in [&lab.client, &lab.outside] {
        client.reaches(web.load_balancer(V4), &["a2"]);
        assert!(!client.dial(web.external_ip(V4)).impatient().outcome().is_answered());
    }
}

fn external_ips_are_limited_to_ranges(lab: &Lab) {
    let [allowed, denied] = [77, 88].map(|last| SocketAddr::from(([203, 0, 113, last], 80)));
    let web = lab.service(&[&lab.a2]).spec("externalIPs", json!([allowed.ip(), denied.ip()])).create();
    lab.client.reaches(allowed, &["a2"]);
    assert_eq!(lab.client.dial(denied).outcome(), Outcome::Failed(ErrorKind::NetworkUnreachable));
    let message = event(lab, &web, "ExternalIPNotAllowed");
    assert!(message.contains("203.0.113.88"), "{message}");
}

/// The one backend that all these new connections reach.
#[track_caller]
fn favourite(dials: &[Dial]) -> String {
    let seen: BTreeSet<_> = dials.iter().flat_map(|&dial| [dial; 6]).map(|dial| dial.tcp().reply.backend).collect();
    assert_eq!(seen.len(), 1, "{} reached {seen:?}", dials[0]);
    seen.into_iter().next().unwrap()
}

/// A rule that tests for DNAT has netfilter translate for sockets too.
fn affinity_holds_when_a_firewall_rule_comes(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).affinity(600).create();
    let dials = FAMILIES.map(|family| [&lab.client, &lab.n1].map(|client| client.dial(web.cluster_ip(family))));
    let favourites = || dials.map(|dials| dials.map(|dial| favourite(&[dial])));
    let before = favourites();
    let _rule = lab.n1.firewall("filter hook forward priority 10", &["ct status dnat accept", "tcp dport 23 drop"]);
    wait_until("netfilter to translate", || {
        let (dial, _open) = (dials[0][0], dials[0][0].tcp());
        !lab.n1.run(&format!("conntrack -L -p tcp -d {}", dial.to.ip())).is_empty()
    });
    assert_eq!(favourites(), before);
}

fn affinity_holds_across_frontends_until_the_backend_goes(lab: &Lab) {
    let pods = [&lab.a1, &lab.a2, &lab.b2, &lab.a3];
    let web = lab.service(&[]).endpoints(pods.map(Backend::endpoint)).load_balancer(&lab.n1).affinity(600).create();
    let mut picks = BTreeSet::new();
    for family in FAMILIES {
        let frontends = [web.load_balancer(family), web.external_ip(family), web.node_port(&lab.n1, family)];
        for index in 0..16 {
            let source = outside_address(lab, family, index);
            picks.insert(favourite(&frontends.map(|frontend| lab.outside.dial(frontend).from(source))));
        }
    }
    assert!(picks.len() > 1, "every client got {picks:?}");

    for client in [&lab.client, &lab.vm, &lab.n1] {
        let dials = [web.cluster_ip(V4), web.load_balancer(V4)].map(|frontend| client.dial(frontend));
        let first = favourite(&dials);
        let others = pods.iter().filter(|pod| pod.name != first).map(|pod| pod.endpoint());
        web.change(|web| web.endpoints(others));
        let second = favourite(&dials);
        assert_ne!(second, first);
        web.change(|web| web.endpoints(pods.map(Backend::endpoint)));
        assert_eq!(favourite(&dials), second, "after the first backend came back");
    }

    web.change(|web| web.spec("sessionAffinity", "None").spec("sessionAffinityConfig", Value::Null));
    lab.client.reaches(web.cluster_ip(V4), &["a1", "a2", "b2", "a3"]);
}

fn affinity_ends_after_its_timeout(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().affinity(1).create();
    let paths = [lab.client.dial(web.cluster_ip(V4)), lab.outside.dial(web.node_port(&lab.n1, V6))];
    paths.iter().for_each(|path| path.reaches(&["a2"]));
    web.set_backends(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]);
    let mut stuck = paths.to_vec();
    wait_until("each client to get another backend after a pause", || {
        // Every connection restarts the timeout, so only silence lets it pass.
        std::thread::sleep(Duration::from_millis(2100));
        stuck.retain(|path| path.tcp().reply.backend == "a2");
        stuck.is_empty()
    });
}

fn a_contested_address_has_one_winner_everywhere(lab: &Lab) {
    let contested: SocketAddr = "203.0.113.77:80".parse().unwrap();
    let victim = lab.service(&[&lab.a1]).create();
    let claims = json!([contested.ip(), victim.cluster_ip(V4).ip()]);
    let rivals = [&lab.a2, &lab.a3].map(|pod| lab.service(&[pod]).spec("externalIPs", claims.clone()).create());
    lab.client.reaches(victim.cluster_ip(V4), &["a1"]);

    // An agent that lists both at once must agree with those that saw them arrive.
    lab.proxy(&lab.n2).restart();
    let winner = favourite(&lab.nodes().map(|node| node.dial(contested)));
    lab.proxy(&lab.n1).says("203.0.113.77");

    let (winner, loser) = if winner == "a2" { (&rivals[0], "a3") } else { (&rivals[1], "a2") };
    winner.delete();
    lab.settle();
    lab.client.reaches(contested, &[loser]);
}

fn backends_are_swapped_without_a_gap(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).load_balancer(&lab.n1).create();
    without_a_failure(new_connections(&every_path(lab, &web)), || {
        for _ in 0..5 {
            web.set_backends(&[&lab.a2, &lab.b2, &lab.a3]);
            web.set_backends(&[&lab.a1]);
        }
    });
}

fn an_excluded_service_is_left_alone(lab: &Lab) {
    let excluded = lab.service(&[&lab.a2]).name("excluded").node_port().create();
    assert_eq!(lab.client.dial(excluded.cluster_ip(V4)).outcome(), Outcome::Dropped);
    lab.outside.dial(excluded.node_port(&lab.n1, V4)).is_refused();
}
