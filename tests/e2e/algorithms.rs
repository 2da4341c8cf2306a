//! How a backend is chosen for a new flow.

use std::collections::BTreeSet;

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(round_robin_takes_turns),
        scenario!(source_hash_follows_the_clients_address),
        scenario!(maglev_gives_a_flow_one_backend_on_every_node),
        scenario!(maglev_with_affinity_gives_a_client_one_backend_on_every_node),
        scenario!(weights_set_the_shares),
        scenario!(a_bad_annotation_gives_an_event_and_the_default),
        scenario!(the_flag_sets_the_default).flags("--algorithm source-hash"),
        scenario!(an_ipvs_scheduler_maps_to_the_nearest).config(json!({"mode": "ipvs", "ipvs": {"scheduler": "sh"}})),
    ];
    all.map(|scenario| scenario.once().shunt_only()).into()
}

const ALL: [&str; 4] = ["a1", "a2", "b2", "a3"];

fn on_four_pods(lab: &Lab) -> Draft<'_> {
    lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).load_balancer(&lab.n1)
}

/// How many of these new connections reach `backend`.
fn share(dial: Dial, connections: usize, backend: &str) -> usize {
    let reaches_it = |stream: Stream| {
        let hit = stream.reply.backend == backend;
        stream.abort();
        hit
    };
    (0..connections).filter(|_| reaches_it(dial.tcp())).count()
}

fn round_robin_takes_turns(lab: &Lab) {
    let web = on_four_pods(lab).annotate("algorithm", "round-robin").create();
    for path in every_path(lab, &web) {
        assert_eq!(ALL.map(|backend| share(path, 20, backend)), [5; 4], "{path}");
    }
}

/// Asserts that each outside address has one backend, whatever its port and entry node, and not all the same.
#[track_caller]
fn assert_chosen_by_address(lab: &Lab, web: &Service) {
    let picks = lab.nodes().map(|node| {
        web.enter_at(node);
        let clients = FAMILIES.into_iter().flat_map(|family| (0..16).map(move |index| (family, index)));
        let pick = |(family, index)| {
            let dial = lab.outside.dial(web.load_balancer(family)).from(outside_address(lab, family, index));
            let seen: BTreeSet<_> = (0..4).map(|_| dial.tcp().reply.backend).collect();
            assert_eq!(seen.len(), 1, "{dial} reached {seen:?}");
            seen
        };
        clients.flat_map(pick).collect::<Vec<_>>()
    });
    assert_eq!([&picks[1], &picks[2]], [&picks[0]; 2], "entry nodes disagree");
    assert!(picks[0].iter().any(|pick| *pick != picks[0][0]), "every client got {}", picks[0][0]);
}

fn source_hash_follows_the_clients_address(lab: &Lab) {
    let web = on_four_pods(lab).annotate("algorithm", "source-hash").create();
    assert_chosen_by_address(lab, &web);
    let dial = lab.client.dial(web.cluster_ip(V4));
    assert_eq!(share(dial, 20, &dial.tcp().reply.backend), 20);
}

fn maglev_gives_a_flow_one_backend_on_every_node(lab: &Lab) {
    // n1 and n2 see the backends arrive one by one, and n3 lists them at once.
    let web = on_four_pods(lab).backends(&[&lab.a3, &lab.n2]).annotate("algorithm", "maglev").create();
    web.set_backends(&[&lab.b2, &lab.a3, &lab.a1]);
    web.set_backends(&[&lab.a2, &lab.b2, &lab.a3, &lab.a1]);
    lab.proxy(&lab.n3).remove();
    lab.proxy(&lab.n3).restart();

    let flows: Vec<_> =
        FAMILIES.repeat(50).into_iter().map(|family| lab.outside.dial(web.load_balancer(family)).udp()).collect();
    let picks = lab.nodes().map(|node| {
        web.enter_at(node);
        flows.iter().map(|flow| flow.ask().backend).collect::<Vec<_>>()
    });
    assert_eq!([&picks[1], &picks[2]], [&picks[0]; 2], "entry nodes disagree");
    assert_eq!(picks[0].iter().map(String::as_str).collect::<BTreeSet<_>>(), ALL.into());
    lab.client.reaches(web.cluster_ip(V4), &ALL);
}

fn maglev_with_affinity_gives_a_client_one_backend_on_every_node(lab: &Lab) {
    assert_chosen_by_address(lab, &on_four_pods(lab).annotate("algorithm", "maglev").affinity(600).create());
}

fn weights_set_the_shares(lab: &Lab) {
    let draft = lab.service(&[&lab.a2.endpoint().weight(10), &lab.a3.endpoint().weight(40)]).load_balancer(&lab.n1);
    let web = draft.create();
    for algorithm in ["random", "maglev", "round-robin"] {
        web.change(|web| web.annotate("algorithm", algorithm));
        for path in [lab.client.dial(web.cluster_ip(V6)), lab.outside.dial(web.load_balancer(V4))] {
            // A fifth of 500, give or take six standard deviations. Equal shares would give 250.
            let light = share(path, 500, "a2");
            assert!((46..=154).contains(&light), "{algorithm} gave the light backend {light} of 500 from {path}");
        }
    }
}

fn a_bad_annotation_gives_an_event_and_the_default(lab: &Lab) {
    let web = on_four_pods(lab).annotate("algorithm", "telepathy").annotate("forwarding", "pigeon").create();
    let path = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={},type=Warning", web.name);
    for value in ["telepathy", "pigeon"] {
        wait_until(&format!("an Event about {value}"), || lab.api().get(&path)["items"].to_string().contains(value));
    }
    lab.outside.reaches(web.load_balancer(V4), &ALL);
    web.set_backends(&[&lab.a2]);
    assert_masqueraded(lab.outside.dial(web.load_balancer(V4)), &lab.n1);
}

fn the_flag_sets_the_default(lab: &Lab) {
    let web = on_four_pods(lab).create();
    assert_chosen_by_address(lab, &web);
    web.change(|web| web.annotate("algorithm", "random"));
    lab.outside.reaches(web.load_balancer(V4), &ALL);
}

fn an_ipvs_scheduler_maps_to_the_nearest(lab: &Lab) {
    lab.proxy(&lab.n1).says("source-hash");
    assert_chosen_by_address(lab, &on_four_pods(lab).create());
}
