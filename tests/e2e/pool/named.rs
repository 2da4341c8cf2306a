//! Named pools, and the annotations of other load balancers.

use shunt_lab::*;

use super::*;
use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(a_service_gets_what_it_asks_for_or_nothing),
        scenario!(a_block_outside_the_subnet_is_announced_on_its_device),
        scenario!(a_routing_table_has_what_the_node_can_serve),
        scenario!(an_agent_killed_right_after_it_announces_leaves_a_record_of_it),
    ];
    all.map(Scenario::once).into()
}

fn a_service_gets_what_it_asks_for_or_nothing(lab: &Lab) {
    let pools = json!({"pools": [
        {"name": "reserved", "addresses": ["192.0.2.220"], "namespaces": ["ingress"]},
        {"name": "public", "addresses": ["192.0.2.230 - 192.0.2.235"], "autoAssign": false},
        {"name": "private", "addresses": ["192.0.2.240/29"]},
    ]});
    let (agents, _permissions) = start_as(lab, &ProxySpec::shunt().pools(pools));
    let asking = |key, value| v4(lab, &lab.a2).annotate(key, value).submit();
    for (key, value, address) in [
        ("algorithm", "random", "192.0.2.240"),
        ("pool", "public", "192.0.2.230"),
        ("metallb.io/address-pool", "public", "192.0.2.231"),
        ("metallb.universe.tf/loadBalancerIPs", "192.0.2.235", "192.0.2.235"),
        ("kube-vip.io/loadbalancerIPs", "192.0.2.246", "192.0.2.246"),
        ("lbipam.cilium.io/ips", "192.0.2.245", "192.0.2.245"),
        ("metallb.io/allow-shared-ip", "dns", "192.0.2.241"),
    ] {
        gets(lab, &asking(key, value), address);
        lab.outside.dial(format!("{address}:80").parse().unwrap()).becomes("a2");
    }
    gets(
        lab,
        &v4(lab, &lab.a3).port(81).annotate("metallb.universe.tf/allow-shared-ip", "dns").submit(),
        "192.0.2.241",
    );
    for (key, value, reason) in [
        ("metallb.universe.tf/address-pool", "privat", "UnknownPool"),
        ("pool", "reserved", "PoolNotAllowed"),
        ("metallb.io/loadBalancerIPs", "192.0.2.99", "AddressUnavailable"),
        ("metallb.io/loadBalancerIPs", "soon", "InvalidAnnotation"),
    ] {
        let refused = asking(key, value);
        event(lab, &refused, reason);
        gets(lab, &refused, "");
    }
    wait_eq("the pending Services", 4.0, || agents[1].metric("shunt_pool_pending_services"));
    assert_eq!(agents[1].metric(r#"shunt_pool_addresses_used{pool="public",family="IPv4"}"#), 3.0);
    assert!(agents[1].cli("status").stdout.contains("the pool private has given out 4 of its 8 IPv4 addresses"));

    let local =
        |pod: &Host, port| v4(lab, pod).port(port).external_local().annotate("addresses", "192.0.2.234").submit();
    let _first = local(&lab.a1, 80);
    event(lab, &local(&lab.a3, 81), "SharedAddressSplit");
}

fn a_block_outside_the_subnet_is_announced_on_its_device(lab: &Lab) {
    let _block = lab.router.temporarily(
        "ip addr add 198.18.200.1/29 dev fabric; ip addr add 2001:db8:77::1/64 dev fabric nodad",
        "ip addr del 198.18.200.1/29 dev fabric; ip addr del 2001:db8:77::1/64 dev fabric",
    );
    let pool = json!({"name": "lan", "addresses": ["198.18.200.2", "2001:db8:77::2"], "devices": ["eth0"]});
    let (_agents, _permissions) = start_as(lab, &ProxySpec::shunt().pools(json!({"pools": [pool]})));
    served(lab, &lab.service(&[&lab.a2]).pending().submit());
}

fn with_routes() -> ProxySpec {
    let pool = json!({"name": "fabric", "addresses": ["198.19.0.8", "2001:db8:77::8"], "announce": "routes"});
    ProxySpec::shunt().pools(json!({"pools": [pool]}))
}

fn count_routes(node: &Node) -> usize {
    node.run("ip route show table all").matches(" table 198 ").count()
}

fn a_routing_table_has_what_the_node_can_serve(lab: &Lab) {
    let (agents, _permissions) = start_as(lab, &with_routes());
    let are = |wanted: [usize; 3]| wait_eq("each node's routes", wanted, || lab.nodes().map(count_routes));
    let web = lab.service(&[&lab.a1]).pending().external_local().submit();
    are([2, 0, 0]);
    web.submit(|web| web.backends(&[&lab.a1, &lab.a2, &lab.a3]));
    are([2, 2, 2]);
    lab.n3.run("ip route flush table 198");
    are([2, 2, 2]);
    lab.exclude(&lab.n1, true);
    agents[1].cli("drain --force --no-wait").success();
    are([0, 0, 2]);
    agents[2].remove();
    are([0, 0, 0]);
}

/// An agent that started from an older plan would withdraw the addresses, by BGP and ARP too.
fn an_agent_killed_right_after_it_announces_leaves_a_record_of_it(lab: &Lab) {
    let (agents, _permissions) = start_as(lab, &with_routes());
    let web = lab.service(&[]).pending().external_local().submit();
    wait_eq("the addresses", 2, || lab.ingress(&web).len());
    for (agent, node, backend) in [(&agents[0], &lab.n1, &lab.a1), (&agents[1], &lab.n2, &lab.a2)] {
        web.submit(|web| web.backends(&[backend]));
        wait_eq("the new routes", 2, || count_routes(node));
        agent.kill();
    }
    agents[1].remove();
    assert_eq!(count_routes(&lab.n2), 0, "routes that `cleanup` has left");

    let _cut = lab.n1.firewall("filter hook output priority 0", &["tcp dport 6443 drop"]);
    lab.n1.run("ip route flush table 198; ip -6 route flush table 198");
    agents[0].spawn();
    wait_eq("the routes of the saved plan", 2, || count_routes(&lab.n1));
}
