//! `explain`, held to what real traffic does.

use std::net::SocketAddr;

use shunt_lab::*;

use super::{ask, assert_line, column};
use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(datagrams_take_the_path_that_was_foretold),
        scenario!(real_traffic_does_what_was_foretold).also_direct(),
        scenario!(each_excluded_endpoint_has_its_reason).once(),
        scenario!(an_address_that_is_left_alone_says_why).once(),
        scenario!(maps_that_differ_from_the_view_are_found).once().flags("--check-interval 1h"),
    ]
}

fn real_traffic_does_what_was_foretold(lab: &Lab) {
    // Source ranges that admit all the lab's clients keep every one of them from the socket hooks.
    let everyone = ["10.0.0.0/8", "192.0.0.0/4", "fd00::/8", "2001:db8::/32"];
    let variants: [&dyn Fn(Draft) -> Draft; 4] = [
        &|draft| draft.source_ranges(&everyone),
        &|draft| draft.external_local().internal_local(),
        &|draft| draft.annotate("forwarding", "dsr"),
        &|draft| draft.source_ranges(&["198.51.100.0/24", "2001:db8:100::/64"]),
    ];
    let backends: [&[&dyn Backend]; 4] = [&[&lab.a1], &[&lab.a2], &[&lab.n1], &[]];
    for (row, variant) in variants.into_iter().enumerate() {
        for (index, backends) in backends.into_iter().enumerate() {
            let (web, family) =
                (variant(lab.service(backends).load_balancer(&lab.n1)).create(), FAMILIES[(row + index) % 2]);
            let (balancer, node_port) = (web.load_balancer(family), web.node_port(&lab.n1, family));
            for (client, to) in [
                (&lab.client, web.cluster_ip(family)),
                (&lab.client, node_port),
                (&lab.vm, web.cluster_ip(family)),
                (&lab.vm, node_port),
                (&lab.a1, balancer),
                (&lab.n1, balancer),
                (&lab.outside, balancer),
                (&lab.outside, node_port),
            ] {
                compare(lab, client.dial(to));
            }
        }
    }
}

#[track_caller]
fn compare(lab: &Lab, dial: Dial) {
    let (agent, source) = (lab.proxy(&lab.n1), dial.host.ip(Family::of(dial.to.ip())));
    let hidden = if dial.host.name == "vm" { "--packet-path" } else { "" };
    let (code, foretold) = ask(agent, &format!("explain {} --from {source} {hidden}", dial.to));
    let context = format!("{dial}: {foretold:#}");
    assert_eq!(foretold["maps"]["agree"], true, "{context}");
    if foretold["verdict"] != "served" {
        let outcome = if foretold["verdict"] == "refused" { Outcome::Refused } else { Outcome::Dropped };
        assert_ne!(foretold["verdict"], "untouched", "{context}");
        return assert_eq!((code, dial.outcome()), (3, outcome), "{context}");
    }
    let endpoint = &foretold["endpoints"][0];
    let counted = || agent.metric(&format!("shunt_new_flows_total{{path={}}}", endpoint["path"]));
    let before = counted();
    let Reply { backend, client } = dial.tcp().reply;
    assert_eq!(
        (code, &endpoint["pod"], counted() - before),
        (0, &json!(backend), flows_counted(&foretold)),
        "{context}"
    );
    let is_as_foretold = match endpoint["source"].as_str() {
        // The node's own socket picks whichever of its addresses is nearest to the backend.
        Some("client") if dial.host.name != "n1" => client.ip() == source,
        _ => lab.n1.owns(client.ip()),
    };
    assert!(is_as_foretold, "the backend saw {client}; {context}");
}

/// No program sees netfilter's own choices.
fn flows_counted(foretold: &Value) -> f64 {
    if foretold["hook"]["place"] == "netfilter" { 0.0 } else { 1.0 }
}

fn datagrams_take_the_path_that_was_foretold(lab: &Lab) {
    let (agent, plain) = (lab.proxy(&lab.n1), lab.service(&[&lab.a2]).node_port().create());
    let sticky = lab.service(&[&lab.a2]).affinity(60).create();
    for family in FAMILIES {
        let inside = [&plain, &sticky].map(|dns| lab.client.dial(dns.cluster_ip(family)));
        let others = [lab.outside.dial(plain.node_port(&lab.n1, family)), lab.n1.dial(plain.cluster_ip(family))];
        for dial in inside.into_iter().chain(others) {
            let foretold = ask(agent, &format!("explain {}/udp --from {}", dial.to, dial.host.ip(family))).1;
            let counted =
                || agent.metric(&format!("shunt_new_flows_total{{path={}}}", foretold["endpoints"][0]["path"]));
            let before = counted();
            dial.udp().ask();
            assert_eq!(counted() - before, flows_counted(&foretold), "{dial}: {foretold:#}");
            assert_eq!(foretold["hook"]["place"], if dial.host.name == "n1" { "netfilter" } else { "ingress" });
        }
    }
}

fn each_excluded_endpoint_has_its_reason(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let [a1, a2, b2, a3] = [&lab.a1, &lab.a2, &lab.b2, &lab.a3].map(Backend::endpoint);
    let explain = |draft: Draft, endpoints: &[Endpoint]| {
        let to = draft.endpoints(endpoints.iter().cloned()).create().cluster_ip(V4);
        let listed = ask(agent, &format!("explain {to}")).1["endpoints"].clone();
        let pairs = column(&listed, "/pod").into_iter().zip(column(&listed, "/excluded"));
        let eligible: Vec<_> = pairs.clone().filter(|(_, why)| why == "null").map(|(pod, _)| pod).collect();
        lab.client.reaches(to, &eligible.iter().map(String::as_str).collect::<Vec<_>>());
        let summary: Vec<_> = pairs.map(|(pod, why)| format!("{pod}:{why}")).collect();
        (summary.join(" "), agent.cli(&format!("explain {to}")).success())
    };
    let mixed = [a1.clone(), a2.clone().terminating(), b2.clone().weight(0), a3.clone().unready()];
    let (summary, text) = explain(lab.service(&[]).name("web"), &mixed);
    assert_eq!(summary, "a1:null a2:terminating b2:zero-weight a3:not-ready");
    assert_line(&text, &["is the ClusterIP of default/web, port tcp-80"]);
    assert_line(&text, &["served by 1 of 4 endpoints"]);
    assert_line(&text, &["a2", "n2", "no", "terminating, and ready endpoints come first"]);

    let zoned = [a1.clone().for_zone("zone-2"), a2.clone().for_zone("zone-1")];
    assert_eq!(explain(lab.service(&[]), &zoned).0, "a2:null a1:hinted-for-other-zone");
    let placed = [a1.clone().for_node("n1"), a2.clone().for_node("n2")];
    assert_eq!(explain(lab.service(&[]), &placed).0, "a1:null a2:hinted-for-other-node");
    let (summary, text) = explain(lab.service(&[]).internal_local(), &[a1.clone().terminating(), a2.clone()]);
    assert_eq!(summary, "a1:null a2:on-other-node");
    assert_line(&text, &["a1", "yes", "terminating, but none is ready"]);

    let sticky = lab.service(&[]).endpoints([a1, a2, b2, a3]).node_port().affinity(600).create().node_port(&lab.n1, V6);
    let chosen = lab.outside.dial(sticky).tcp().reply.backend;
    let text = agent.cli(&format!("explain {sticky} --from {}", lab.outside.ip(V6))).success();
    assert_line(&text, &[&format!(" {chosen} "), "affinity holds this client here"]);
    assert_line(&text, &["Hook", "as it arrives by eth0"]);
}

fn an_address_that_is_left_alone_says_why(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let web = lab.service(&[&lab.a2]).name("web").node_port().create();
    let says = |words: String, why: &str| {
        let ran = agent.cli(&format!("explain {words}"));
        assert_eq!(ran.code, Some(3), "{ran:?}");
        assert_line(&ran.stdout, &["left alone", why]);
    };
    let cluster_ip = web.cluster_ip(V4);
    says(format!("{cluster_ip}/sctp"), "belongs to default/web, but has only 80/TCP, 80/UDP");
    says(web.node_port(&lab.n2, V4).to_string(), "is not an address of this node");
    says(format!("[::1]:{}", web.node_port_number()), "is not among --nodeport-addresses");
    says(format!("127.0.0.1:{} --from pod", web.node_port_number()), "only the node itself");
    says(lab.a2.address(V6).to_string(), "is an endpoint of default/");
    says("10.111.0.1:1".into(), "no Service has it here");
    assert_line(&agent.cli(&format!("explain {cluster_ip} --from ::1")).failure(), &["different families"]);
    assert_eq!(agent.cli("explain web:80").code, Some(2));

    agent.cli("drain --force --timeout 1ms");
    says(cluster_ip.to_string(), "the node is draining");
    agent.cli("drain --undo").success();

    let address = format!("{}/32 dev lo", cluster_ip.ip());
    let _cache = lab.n1.temporarily(&format!("ip addr add {address}"), &format!("ip addr del {address}"));
    // As under kube-proxy, the address alone takes nothing over: that needs a NOTRACK rule too.
    wait_until("the remark", || agent.cli(&format!("explain {cluster_ip}")).success().contains("NodeLocal DNSCache"));
    lab.client.reaches(cluster_ip, &["a2"]);
}

fn maps_that_differ_from_the_view_are_found(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let web = lab.service(&[&lab.a1, &lab.a2]).name("web").only(V4).load_balancer(&lab.n1);
    let to: SocketAddr = web.source_ranges(&["198.51.100.0/24"]).create().load_balancer(V4);
    assert_line(&agent.cli(&format!("explain {to}")).success(), &["the kernel agrees with the agent's view"]);
    for (map, difference) in [
        ("members", "other entries of the Service are not".to_owned()),
        ("backends", format!("they lack {}, {}", lab.a1.address(V4), lab.a2.address(V4))),
        ("frontends", "they lack this frontend of default/web".into()),
    ] {
        pins::entries(&lab.n1, map).keys().for_each(|key| pins::delete(&lab.n1, map, key));
        let ran = agent.cli(&format!("explain {to}"));
        assert_eq!(ran.code, Some(4), "{ran:?}");
        assert_line(&ran.stdout, &["Maps", &difference]);
    }
    agent.restart();
    agent.cli(&format!("explain {to}")).success();
}
