//! The time that the TC programs take for one packet on each path, as `BPF_PROG_TEST_RUN` reports it. Needs root.
//!
//! The kernel's own repetition would feed a program the packet that it has just rewritten. So each figure is the median
//! of single runs. It includes reading the clock, which the first row shows, and the processor is colder than under a
//! stream of packets. Every run's output is checked. `--quick` leaves out the rows that need a million flows.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/packets/harness/mod.rs"]
mod harness;

use harness::{
    Hook::{Driver, In, Out},
    *,
};
use shunt::datapath::{SizeOverrides, kernel::bpf::Program};
use shunt_common::routing::RoutingFlags;
use shunt_services::{
    Family,
    Protocol::{Tcp, Udp},
};

const RUNS: u32 = 10_000;
/// Half of them in each family.
const MANY_FLOWS: u32 = 1_000_000;

/// A name, the program that runs, and a function that returns nanoseconds.
type Row = (&'static str, Program, fn(&mut Node) -> u32);

const ON_AN_IDLE_NODE: &[Row] = &[
    ("Not IP: the cost of measuring", Program::Ingress, not_ip),
    ("Bystander, TCP", Program::Ingress, |node| bystander(node, In(UPLINK), ongoing(Tcp, ACK, 1, 1), 40_000)),
    ("Bystander, TCP SYN", Program::Ingress, |node| bystander(node, In(UPLINK), opening(Tcp), 40_000)),
    ("Bystander, UDP", Program::Ingress, |node| bystander(node, In(UPLINK), opening(Udp), 40_000)),
    ("Bystander, UDP from a SNAT port", Program::Egress, |node| bystander(node, Out(UPLINK), opening(Udp), 20_000)),
    ("Stack, new flow", Program::Ingress, choose),
    ("Stack, a UDP flow's later datagram", Program::Ingress, choose_as_before),
    ("Direct, request", Program::Ingress, |node| established(node, DIRECT, Connection::request)),
    ("Direct, reply", Program::Ingress, |node| established(node, DIRECT, Connection::reply)),
    ("Direct, new flow", Program::Ingress, |node| new_flow(node, DIRECT)),
    ("SNAT, established", Program::Ingress, |node| established(node, SNAT, Connection::request)),
    ("SNAT, new flow", Program::Ingress, |node| new_flow(node, SNAT)),
    ("DSR encapsulation, established", Program::Ingress, |node| encapsulate(node, In(UPLINK))),
    ("DSR decapsulation, established", Program::Ingress, decapsulate),
    ("XDP: a packet that it ignores", Program::Xdp, |node| {
        bystander(node, Driver(UPLINK), ongoing(Tcp, ACK, 1, 1), 40_000)
    }),
    ("XDP: SNAT, established", Program::Xdp, snat_by_xdp),
    ("XDP: DSR encapsulation", Program::Xdp, |node| encapsulate(node, Driver(UPLINK))),
];

const AMONG_MANY_FLOWS: &[Row] = &[
    ("Direct, request, any of a million flows", Program::Ingress, one_of_many),
    ("Bystander, TCP, beside a million flows", Program::Ingress, bystander_among_many),
];

fn main() {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let mut node = Node::load();
    node.checks_nic_sum = false;
    println!("| Path | IPv4, ns | IPv6, ns | Program | Verified instructions |\n|---|--:|--:|---|--:|");
    print_rows(&mut node, ON_AN_IDLE_NODE, Node::reset);
    if !std::env::args().any(|argument| argument == "--quick") {
        fill(&mut node);
        print_rows(&mut node, AMONG_MANY_FLOWS, |node, family| node.family = family);
    }
}

fn print_rows(node: &mut Node, rows: &[Row], prepare: fn(&mut Node, Family)) {
    for &(name, program, measure) in rows {
        let [v4, v6] = FAMILIES.map(|family| {
            prepare(node, family);
            measure(node)
        });
        let instructions = node.programs.info(program).unwrap().verified_instruction_count().unwrap_or(0);
        println!("| {name} | {v4} | {v6} | `{}` | {instructions} |", program.name());
    }
}

fn median(run: impl FnMut(u32) -> Outcome) -> u32 {
    let mut nanos: Vec<u32> = (0..RUNS).map(run).map(|outcome| outcome.nanos).collect();
    nanos.sort_unstable();
    nanos[nanos.len() / 2]
}

/// Runs the same packet each time, and must start no flow.
fn repeat(node: &mut Node, hook: Hook, packet: &Packet, verdict: Verdict, expected: &Packet) -> u32 {
    let (packet, expected, new_flows) = (packet.bytes(), expected.bytes(), node.counters().new_flows);
    let nanos = median(|_| {
        let outcome = node.run(hook, &packet);
        outcome.assert_is(verdict, &expected);
        outcome
    });
    assert_eq!(node.counters().new_flows, new_flows);
    nanos
}

fn not_ip(node: &mut Node) -> u32 {
    let lldp = [&UPLINK.mac()[..], &UPLINK.neighbour_mac(), &[0x88, 0xcc], &[0; 46]].concat();
    median(|_| {
        let outcome = node.run_frame(In(UPLINK), &lldp);
        outcome.assert_untouched(&[]);
        outcome
    })
}

/// A packet between the node and the outside, on a node that has a Service.
fn bystander(node: &mut Node, hook: Hook, transport: Transport, node_port: u16) -> u32 {
    node.set_routing(RoutingFlags::empty());
    node.serve(&node.service(Tcp, &[REMOTE_POD]));
    let (here, there) = (node.at(NODE, node_port), node.at(OTHER_CLIENT, 443));
    let (src, dst) = if hook == Out(UPLINK) { (here, there) } else { (there, here) };
    let packet = Packet::new(src, dst, transport).carrying(64);
    repeat(node, hook, &packet, Verdict::Pass, &packet)
}

fn choose(node: &mut Node) -> u32 {
    node.set_routing(RoutingFlags::empty());
    node.serve(&node.service(Tcp, &[REMOTE_POD]));
    let directive = node.masquerade_to(REMOTE_POD);
    median(|run| {
        let outcome = node.run(In(UPLINK), &node.first_packet(10_000 + run as u16, SNAT, Tcp).bytes());
        outcome.assert_directed(directive, &[]);
        outcome
    })
}

fn choose_as_before(node: &mut Node) -> u32 {
    node.set_routing(RoutingFlags::empty());
    node.serve(&node.service(Udp, &[REMOTE_POD]));
    let datagram = node.first_packet(40_000, SNAT, Udp).carrying(64);
    node.assert_directs(UPLINK, &datagram, node.masquerade_to(REMOTE_POD));
    repeat(node, In(UPLINK), &datagram, Verdict::Pass, &datagram)
}

fn established(node: &mut Node, way: Way, packet: fn(&Connection) -> Packet) -> u32 {
    let connection = node.connect(way, Tcp);
    assert_eq!(node.live_entries(), 2);
    let packet = packet(&connection).carrying(64);
    let (leg, expected) = connection.translation(&packet);
    repeat(node, leg.hooks[0], &packet, leg.verdict, &expected)
}

fn new_flow(node: &mut Node, way: Way) -> u32 {
    node.serve(&node.service_for(way, Tcp));
    let opened = |node: &Node| node.counters().new_flows.iter().sum::<u64>();
    let before = opened(node);
    let nanos = median(|run| {
        let syn = node.first_packet(10_000 + run as u16, way, Tcp);
        let outcome = node.cross(way.there.hooks, &syn.bytes());
        let (arrived, source) = (outcome.read(), way.disguise.unwrap_or(way.client).ip(node.family));
        assert_eq!((outcome.verdict, arrived.src.ip()), (way.there.verdict, source));
        assert_eq!(arrived.dst, node.at(way.backend, BACKEND_PORT));
        outcome
    });
    assert_eq!(opened(node) - before, u64::from(RUNS));
    nanos
}

fn snat_by_xdp(node: &mut Node) -> u32 {
    // Only TC renews a shortcut.
    node.stop_clock();
    let connection = node.connect(SNAT, Tcp);
    let packet = connection.request().carrying(64);
    repeat(node, Driver(UPLINK), &packet, Verdict::Redirect, &connection.translation(&packet).1)
}

fn encapsulate(node: &mut Node, hook: Hook) -> u32 {
    if hook == Driver(UPLINK) {
        node.stop_clock();
    }
    node.serve(&node.dsr_service(Tcp, &[REMOTE_POD], "maglev"));
    let syn = node.first_packet(40_000, SNAT, Tcp);
    let data = Packet { transport: ongoing(Tcp, ACK, CLIENT_SEQ, BACKEND_SEQ), ..syn.clone() };
    let [source, _] = [&syn, &data].map(|packet| node.run(In(UPLINK), &packet.bytes()).read().src);
    assert_eq!(node.live_entries(), 1);
    // With no payload: the same data again and again would look like a stalled connection.
    let expected = node.encapsulated(&data.clone().after_hops(1).bytes(), source, OTHER_NODE, REMOTE_POD);
    repeat(node, hook, &data, Verdict::Redirect, &expected)
}

fn decapsulate(node: &mut Node) -> u32 {
    node.set_routing(RoutingFlags::empty());
    node.serve(&node.dsr_service(Tcp, &[LOCAL_POD], "maglev"));
    let inner =
        Packet { transport: ongoing(Tcp, ACK, CLIENT_SEQ, BACKEND_SEQ), ..node.first_packet(40_000, SNAT, Tcp) };
    repeat(node, In(UPLINK), &node.encapsulated_for_here(&inner.bytes()), Verdict::Pass, &inner)
}

/// Many clients connect, and the Service is deleted.
fn fill(node: &mut Node) {
    node.reset(Family::V4);
    node.size_tables(&SizeOverrides { max_tcp_flows: Some(2 * MANY_FLOWS), ..Default::default() });
    for family in FAMILIES {
        node.family = family;
        let (service, syn) = (node.service_for(DIRECT, Tcp), node.first_packet(0, DIRECT, Tcp));
        node.serve(&service);
        for index in 0..MANY_FLOWS / 2 {
            let connection = node.open_with(&Packet { src: nth_client(family, index), ..syn.clone() }, DIRECT, Tcp);
            node.establish(&connection);
        }
        node.plan(&service.name, None);
    }
    assert_eq!(node.entries(), 2 * MANY_FLOWS as usize);
}

/// Each run takes another flow, so its entry is not in the processor's cache. No Service is there to start one.
fn one_of_many(node: &mut Node) -> u32 {
    let (frontend, backend) = (node.at(LOAD_BALANCER, SERVICE_PORT), node.at(LOCAL_POD, BACKEND_PORT));
    median(|run| {
        let client = nth_client(node.family, run * (MANY_FLOWS / 2 / RUNS));
        let connection = Connection { way: DIRECT, protocol: Tcp, client, frontend, source: client, backend };
        node.carry(&connection, &connection.request().carrying(64))
    })
}

/// Each run has another tuple, for the same reason.
fn bystander_among_many(node: &mut Node) -> u32 {
    median(|run| {
        let packet = Packet::new(nth_client(node.family, run), node.at(NODE, 22), ongoing(Tcp, ACK, 1, 1));
        let outcome = node.run(In(UPLINK), &packet.carrying(64).bytes());
        outcome.assert_untouched(&[]);
        outcome
    })
}
