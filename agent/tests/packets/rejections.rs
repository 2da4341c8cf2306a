//! What cannot be delivered is answered with a RST or an ICMP error, or dropped, and is always counted.

use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};
use shunt_common::{report::Reason, time};
use shunt_services::{Protocol, Service, TrafficPolicy};

use crate::{harness::*, icmp::*, *};

/// The outcome is an error of this kind from the packet's destination, which quotes enough of `bytes` to find a socket.
#[track_caller]
pub fn assert_error(outcome: &Outcome, reason: Reason, (kind, code, rest): Kind, sent: &Packet, bytes: &[u8]) {
    let error = outcome.rejection(reason);
    assert_eq!(error.transport, Transport::Icmp { kind, code, rest });
    assert_eq!((error.src.ip(), error.dst.ip()), (sent.dst.ip(), sent.src.ip()));
    assert!(bytes.starts_with(&error.payload), "{} does not quote {}", hex(&error.payload), hex(bytes));
    assert!(error.payload.len() >= bytes.len().min(sent.ip_len() + 20), "the quote is {}", hex(&error.payload));
}

#[test]
fn an_empty_service_resets_tcp() {
    for way in [SNAT, BY_NODE_PORT, FROM_POD, FROM_NODE] {
        each_family(|node| {
            node.serve(&node.service(Protocol::Tcp, &[]));
            let syn = node.first_packet(40_000, way, Protocol::Tcp);
            let with_mss = Transport::Tcp { flags: SYN, seq: CLIENT_SEQ - 1, ack: 0, options: vec![2, 4, 5, 0xb4] };
            for syn in [syn.clone(), syn.clone().with_options().carrying(33), Packet { transport: with_mss, ..syn }] {
                let outcome = node.cross(way.there.hooks, &syn.bytes());
                let transport = Transport::tcp(RST | ACK, 0, CLIENT_SEQ + syn.payload.len() as u32);
                let expected = Read { src: syn.dst, dst: syn.src, transport, payload: Vec::new() };
                assert_eq!(outcome.rejection(Reason::NO_ENDPOINTS), expected);
                let expected_macs = match way.there.hooks[0] {
                    Hook::In(device) | Hook::Driver(device) => [device.neighbour_mac(), device.mac()],
                    Hook::Out(device) => [device.mac(), device.neighbour_mac()],
                };
                assert_eq!(outcome.macs, expected_macs);
            }
            assert_eq!(node.entries(), 0);
        });
    }
}

#[test]
fn an_empty_service_calls_its_port_unreachable() {
    for protocol in [Protocol::Udp, Protocol::Sctp] {
        each_family(|node| {
            node.serve(&node.service(protocol, &[]));
            for (way, len) in
                [SNAT, FROM_NODE].into_iter().flat_map(|way| (0..28).chain([1200]).map(move |len| (way, len)))
            {
                let plain = node.first_packet(40_000, way, protocol).carrying(len);
                let sent = if len % 3 == 0 { plain.with_options() } else { plain };
                let outcome = node.cross(way.there.hooks, &sent.bytes());
                assert_error(&outcome, Reason::NO_ENDPOINTS, port_unreachable(node.family), &sent, &sent.bytes());
            }
        });
    }
}

#[test]
fn a_service_that_gets_a_backend_serves_a_client_that_it_refused() {
    each_protocol(|node, protocol| {
        node.serve(&node.service(protocol, &[]));
        node.run(Hook::In(UPLINK), &node.first_packet(40_000, SNAT, protocol).bytes()).rejection(Reason::NO_ENDPOINTS);
        node.connect(SNAT, protocol);
    });
}

#[test]
fn a_local_policy_with_no_local_backend_drops() {
    each_protocol(|node, protocol| {
        node.serve(&Service { external_policy: TrafficPolicy::Local, ..node.service(protocol, &[REMOTE_POD]) });
        let first = node.first_packet(40_000, SNAT, protocol);
        node.run(Hook::In(UPLINK), &first.bytes()).assert_dropped(Reason::NO_LOCAL_ENDPOINTS);
    });
}

#[test]
fn source_ranges_guard_the_load_balancer_address_only() {
    each_protocol(|node, protocol| {
        let mut service = node.service(protocol, &[REMOTE_POD]);
        service.ports[0].source_ranges = vec![CLIENT.ip(node.family).into()];
        node.serve(&service);
        node.connect_from(40_000, SNAT, protocol);
        node.connect_from(40_000, Way { client: OTHER_CLIENT, ..BY_NODE_PORT }, protocol);
        let first = node.first_packet(40_000, Way { client: OTHER_CLIENT, ..SNAT }, protocol);
        node.run(Hook::In(UPLINK), &first.bytes()).assert_dropped(Reason::SOURCE_RANGE);
    });
}

#[test]
fn a_packet_one_byte_too_big_is_answered_with_the_mtu() {
    each_protocol(|node, protocol| {
        let connection = node.connect(Way { backend: NARROW_POD, ..SNAT }, protocol);
        for (packet, mtu) in [(connection.request(), NARROW_MTU), (connection.reply(), MTU)] {
            node.carry(&connection, &packet.clone().sized(mtu));
            let sent = packet.sized(mtu + 1);
            let outcome = node.run(Hook::In(UPLINK), &sent.bytes());
            assert_error(&outcome, Reason::TOO_BIG, too_big(node.family, mtu), &sent, &sent.bytes());
        }
    });
}

#[test]
fn of_fragments_that_are_too_big_only_the_first_is_answered() {
    each_family(|node| {
        let sent = node.connect(Way { backend: NARROW_POD, ..SNAT }, Protocol::Udp).request().carrying(3000);
        let pieces = sent.fragments(1448);
        let outcome = node.run(Hook::In(UPLINK), &pieces[0]);
        assert_error(&outcome, Reason::TOO_BIG, too_big(node.family, NARROW_MTU), &sent, &pieces[0]);
        node.run(Hook::In(UPLINK), &pieces[1]).assert_dropped(Reason::TOO_BIG);
    });
}

#[test]
fn an_aggregate_is_measured_by_its_segments() {
    each_family(|node| {
        let connection = node.connect(Way { backend: NARROW_POD, ..SNAT }, Protocol::Tcp);
        let sent = connection.request().carrying(3000);
        node.gso_size = (NARROW_MTU - connection.request().bytes().len()) as u32;
        node.carry(&connection, &sent);
        node.gso_size += 1;
        let outcome = node.run(Hook::In(UPLINK), &sent.bytes());
        assert_error(&outcome, Reason::TOO_BIG, too_big(node.family, NARROW_MTU), &sent, &sent.bytes());
    });
}

#[test]
fn an_sctp_aggregate_has_no_segment_size_to_measure() {
    const GSO_BY_FRAGS: u32 = 0xffff;
    each_family(|node| {
        let connection = node.connect(FROM_NODE, Protocol::Sctp);
        node.gso_size = GSO_BY_FRAGS;
        node.carry(&connection, &connection.request().carrying(3000));
    });
}

#[test]
fn a_packet_that_skips_the_stack_still_runs_out_of_hops() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        node.carry(&connection, &Packet { ttl: 2, ..connection.request() });
        for ttl in [0, 1] {
            let sent = Packet { ttl, ..connection.request() };
            let outcome = node.run(Hook::In(UPLINK), &sent.bytes());
            assert_error(&outcome, Reason::TTL_EXPIRED, time_exceeded(node.family), &sent, &sent.bytes());
        }
    });
}

#[test]
fn errors_and_resets_are_never_answered() {
    each_family(|node| {
        let connection = node.connect(SNAT, Protocol::Tcp);
        let error =
            connection.translation(&connection.reply()).1.error(ROUTER.ip(node.family), time_exceeded(node.family), 99);
        for packet in [error, connection.client_segment(RST, CLIENT_SEQ)] {
            node.run(Hook::In(UPLINK), &Packet { ttl: 1, ..packet }.bytes()).assert_dropped(Reason::TTL_EXPIRED);
        }
    });
}

#[test]
fn the_node_drops_what_it_cannot_route() {
    each_protocol(|node, protocol| {
        node.serve(&node.service(protocol, &[LOST_POD]));
        let first = node.first_packet(40_000, FROM_NODE, protocol);
        node.run(Hook::Out(UPLINK), &first.bytes()).assert_dropped(Reason::NO_ROUTE);
    });
}

#[test]
fn icmp_errors_are_limited_and_resume_after_a_second_at_any_uptime() {
    in_family(Family::V4, |node| {
        node.serve(&node.service(Protocol::Udp, &[]));
        let datagram = node.first_packet(40_000, SNAT, Protocol::Udp).bytes();
        // The limit is for each CPU.
        let mut one_cpu = CpuSet::new();
        one_cpu.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one_cpu).unwrap();
        for now in [0, 1 << 31, u32::MAX - 90, 3 << 30] {
            node.set_clock(now - now % time::seconds(1) + time::seconds(1) / 2);
            node.stop_clock();
            let mut outcomes = (0..100_000).map(|_| node.run(Hook::In(UPLINK), &datagram));
            let unanswered = outcomes.find(|outcome| outcome.verdict == Verdict::Drop);
            unanswered.expect("every datagram was answered").assert_dropped(Reason::NO_ENDPOINTS);
            node.skip(2);
            node.run(Hook::In(UPLINK), &datagram).rejection(Reason::NO_ENDPOINTS);
        }
    });
}
