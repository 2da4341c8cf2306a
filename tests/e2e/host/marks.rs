//! Packet marks and routing rules that choose a VPN, which no packet may get round.

use std::net::SocketAddr;

use shunt_lab::{
    packet::{Counter, addressed_to},
    *,
};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(every_path_follows_a_mark).once().also_direct().also_in_the_long_vm_run(),
        scenario!(the_packet_path_follows_a_mark).flags("--socket-lb off").once().also_offloaded(),
        scenario!(a_mark_from_an_output_rule_or_a_socket_is_followed).once(),
        scenario!(open_flows_move_into_the_stack_when_a_rule_appears).flags("--socket-lb off").also_offloaded(),
        scenario!(open_udp_flows_move_into_a_new_vpn).once(),
        scenario!(replies_follow_the_route_into_a_vpn).once().also_direct(),
        scenario!(stack_routing_shows_every_client_to_the_forward_chain).flags("--routing stack").also_offloaded(),
    ]
}

const MARK: u32 = 0x40;
const MARKING_HOOKS: [&str; 2] = ["filter hook prerouting priority 0", "route hook output priority 0"];

/// Joins n1 and n2 by a tunnel, which packets with [`MARK`] take.
fn vpn(lab: &Lab) -> Vec<Undo> {
    let ends = Addresses::new("10.244.9.0", "fd00:10:244:9::");
    let mut undo = Vec::from(tun::join([(&lab.n1, ends.plus(1)), (&lab.n2, ends.plus(2))]));
    for node in [&lab.n1, &lab.n2] {
        node.sysctl(&["ipv4/conf/tun0/rp_filter=2"]);
        attaches_to(lab.proxy(node), &["tun0"]);
        node.run("ip route add default dev tun0 table 7; ip -6 route add default dev tun0 table 7");
        undo.push(route_marks(lab, node));
    }
    undo
}

fn route_marks(lab: &Lab, node: &Node) -> Undo {
    let rules =
        |verb| format!("ip rule {verb} fwmark {MARK}/{MARK} table 7; ip -6 rule {verb} fwmark {MARK}/{MARK} table 7");
    let undo = node.temporarily(&rules("add"), &rules("del"));
    routes_by(lab.proxy(node), "stack");
    undo
}

fn leaves_the_stack(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    routes_by(agent, if agent.spec().flags.iter().any(|flag| flag == "direct") { "direct" } else { "redirect" });
}

fn mark_packets_for_a2(lab: &Lab, hook: &str) -> Undo {
    let rules = FAMILIES.map(|family| format!("{} meta mark set meta mark | {MARK}", addressed_to(lab.a2.ip(family))));
    lab.n1.firewall(hook, &[&rules[0], &rules[1]])
}

/// Counts the packets for a2 that reach its node outside the tunnel.
fn in_clear(lab: &Lab) -> [Counter; 2] {
    FAMILIES.map(|family| lab.n2.count("prerouting", &format!("iif eth0 {}", addressed_to(lab.a2.ip(family)))))
}

fn assert_none(counters: &[Counter]) {
    assert_eq!(counters.iter().map(Counter::packets).sum::<u64>(), 0, "packets outside the tunnel");
}

fn every_path_follows_a_mark(lab: &Lab) {
    {
        let _marks = MARKING_HOOKS.map(|hook| mark_packets_for_a2(lab, hook));
        let _vpn = vpn(lab);
        assert!(status(lab.proxy(&lab.n1))["routingReason"].as_str().unwrap().contains("marks"));
        let (web, clear) = (lab.service(&[&lab.a2]).load_balancer(&lab.n1).create(), in_clear(lab));
        let own_node_ports = FAMILIES.map(|family| lab.n1.dial(web.node_port(&lab.n1, family)));
        every_path(lab, &web).into_iter().chain(own_node_ports).for_each(|path| assert_carries(path, &lab.a2));
        assert_none(&clear);
    }
    lab.forget_path_mtus();
    leaves_the_stack(lab);
}

fn the_packet_path_follows_a_mark(lab: &Lab) {
    every_path_follows_a_mark(lab);
}

fn a_mark_from_an_output_rule_or_a_socket_is_followed(lab: &Lab) {
    let _vpn = vpn(lab);
    let (dns, clear) = (lab.service(&[&lab.a2]).create(), in_clear(lab));
    for frontend in FAMILIES.map(|family| dns.cluster_ip(family)) {
        let marked = lab.n1.dial(frontend).udp();
        socket2::SockRef::from(&marked.socket).set_mark(MARK).unwrap();
        marked.socket.connect(frontend).unwrap();
        assert_eq!(marked.ask().backend, "a2");
    }
    let _marks = mark_packets_for_a2(lab, "route hook output priority 0");
    for family in FAMILIES {
        assert_eq!(lab.n1.dial(dns.cluster_ip(family)).connected_udp().ask().backend, "a2");
    }
    assert_none(&clear);
}

fn open_flows_move_into_the_stack_when_a_rule_appears(lab: &Lab) {
    let web = lab.service(&[&lab.a2, &lab.a3]).load_balancer(&lab.n1).create();
    let dsr = lab.service(&[&lab.a2, &lab.a3]).load_balancer(&lab.n1).annotate("forwarding", "dsr").create();
    dsr.external_frontends(&lab.n1).into_iter().for_each(|to| lab.outside.reaches(to, &["a2", "a3"]));
    let mut paths = every_path(lab, &web);
    paths.extend(FAMILIES.map(|family| lab.n1.dial(web.node_port(&lab.n1, family))));
    paths.extend(FAMILIES.map(|family| lab.outside.dial(dsr.load_balancer(family))));
    // Only DSR skips the stack by default.
    let (stream, client) = (lab.outside.dial(dsr.node_port(&lab.n1, V4)).tcp(), lab.outside.ip(V4));
    let forwarded = lab.n1.count("forward", &format!("ip saddr {client}"));
    stream.echo(100);
    assert_eq!(forwarded.packets(), 0);
    undisturbed(&paths, || {
        drop(route_marks(lab, &lab.n1));
        leaves_the_stack(lab);
    });
    let (_rule, before) = (route_marks(lab, &lab.n1), forwarded.packets());
    stream.echo(1 << 18);
    assert!(forwarded.packets() > before, "the old connection still skips the stack");
}

fn open_udp_flows_move_into_a_new_vpn(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    let flows: Vec<_> = every_path(lab, &dns).into_iter().map(Dial::connected_udp).collect();
    flows.iter().for_each(|flow| (0..2).for_each(|_| drop(flow.ask())));
    let (_marks, _vpn) = (MARKING_HOOKS.map(|hook| mark_packets_for_a2(lab, hook)), vpn(lab));
    let clear = in_clear(lab);
    flows.iter().for_each(|flow| flow.moves_to("a2"));
    assert_none(&clear);
}

/// The client's requests come in clear, and the node has a route to it through the tunnel.
fn replies_follow_the_route_into_a_vpn(lab: &Lab) {
    let ends = Addresses::new("172.16.9.0", "fd00:16:9::");
    let _vpn = tun::join([(&lab.n1, ends.plus(1)), (&lab.outside, ends.plus(2))]);
    attaches_to(lab.proxy(&lab.n1), &["tun0"]);
    let loose = "echo {} > /proc/sys/net/ipv4/conf/eth0/rp_filter";
    let _loose = lab.n1.temporarily(&loose.replace("{}", "2"), &loose.replace("{}", "0"));
    for family in FAMILIES {
        let client = lab.outside.ip(family);
        lab.n1.run(&format!("ip route add {client} dev tun0"));
        let clear = lab.router.count_replies(&lab.n1, client);
        for backend in [&lab.a1, &lab.a2] {
            let web = lab.service(&[backend]).node_port().create();
            lab.outside.dial(web.node_port(&lab.n1, family)).from(SocketAddr::new(client, 0)).reaches(&[&backend.name]);
        }
        assert_none(&[clear]);
    }
}

fn stack_routing_shows_every_client_to_the_forward_chain(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        assert_served(lab, &[&lab.client, &lab.vm], backend, &FAMILIES);
    }
    let bans = FAMILIES.map(|family| format!("{} saddr {} drop", family.pick("ip", "ip6"), lab.outside.ip(family)));
    let _bans = lab.n1.firewall("filter hook forward priority -1", &[&bans[0], &bans[1]]);
    for forwarding in ["snat", "dsr"] {
        let web = lab.service(&[&lab.a2]).node_port().annotate("forwarding", forwarding).create();
        for family in FAMILIES {
            let dial = lab.outside.dial(web.node_port(&lab.n1, family));
            assert_eq!(dial.impatient().outcome(), Outcome::Dropped, "{forwarding}");
            dial.from(outside_address(lab, family, 1)).reaches(&["a2"]);
        }
    }
}
