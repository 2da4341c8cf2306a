//! What cannot be delivered is always counted. Netfilter turns a new flow away; the programs answer for their own.

use nix::sched::sched_getcpu;
use shunt_common::{netfilter::Directive, report::Reason, time};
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
fn netfilter_is_told_to_reject_a_client_of_an_empty_service() {
    let from_pod = Way { client: CLIENT_POD, frontend: (CLUSTER_IP, SERVICE_PORT), ..SNAT };
    each_routing_and_protocol(|node, protocol| {
        node.serve(&node.service(protocol, &[]));
        for (device, way) in [(UPLINK, SNAT), (UPLINK, BY_NODE_PORT), (CLIENT_POD_VETH, from_pod)] {
            let outcome = node.run(Hook::In(device), &node.first_packet(40_000, way, protocol).bytes());
            outcome.assert_directed(Directive(0xd000_0001), &[Reason::NO_ENDPOINTS]);
        }
        assert_eq!(node.entries(), 0);
    });
}

#[test]
fn an_error_quotes_a_packet_of_any_length_and_goes_back_the_way_that_it_came() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        for len in (0..28).chain([1200]) {
            let plain = Packet { ttl: 1, ..connection.request().carrying(len) };
            let sent = if len % 3 == 0 { plain.with_options() } else { plain };
            let outcome = node.run(Hook::In(UPLINK), &sent.bytes());
            assert_error(&outcome, Reason::TTL_EXPIRED, time_exceeded(node.family), &sent, &sent.bytes());
            assert_eq!(outcome.macs, [UPLINK.neighbour_mac(), UPLINK.mac()]);
        }
    });
}

#[test]
fn a_service_that_gets_a_backend_serves_a_client_that_it_refused() {
    each_protocol(|node, protocol| {
        node.serve(&node.service(protocol, &[]));
        node.run(Hook::In(UPLINK), &node.first_packet(40_000, SNAT, protocol).bytes())
            .assert_directed(Directive::REJECT, &[Reason::NO_ENDPOINTS]);
        node.connect(SNAT, protocol);
    });
}

#[test]
fn a_local_policy_with_no_local_backend_drops() {
    each_routing_and_protocol(|node, protocol| {
        node.serve(&Service { external_policy: TrafficPolicy::Local, ..node.service(protocol, &[REMOTE_POD]) });
        let first = node.first_packet(40_000, SNAT, protocol);
        node.run(Hook::In(UPLINK), &first.bytes())
            .assert_directed(Directive(0xd000_0000), &[Reason::NO_LOCAL_ENDPOINTS]);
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
        node.run(Hook::In(UPLINK), &first.bytes()).assert_directed(Directive::DROP, &[Reason::SOURCE_RANGE]);
        if protocol != Protocol::Udp {
            // Netfilter would pick a connection up from any segment.
            let later = Packet { transport: ongoing(protocol, ACK, CLIENT_SEQ, BACKEND_SEQ), ..first };
            node.assert_directs(UPLINK, &later, Directive::DROP);
        }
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
        let connection = node.connect(RELEASED_FROM_NODE, Protocol::Sctp);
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
        let (connection, route) = (node.connect(SNAT, protocol), format!("unreachable {}", REMOTE_POD.ip(node.family)));
        run_ip(&[format!("route add {route}")]);
        node.next_generation();
        let outcome = node.run(Hook::In(UPLINK), &connection.request().bytes());
        run_ip(&[format!("route del {route}")]);
        outcome.assert_dropped(Reason::NO_ROUTE);
    });
}

#[test]
fn icmp_errors_are_limited_and_resume_after_a_second_at_any_uptime() {
    in_family(Family::V4, |node| {
        node.serve(&node.service(Protocol::Udp, &[REMOTE_POD]));
        let datagram = Packet { ttl: 1, ..node.first_packet(40_000, SNAT, Protocol::Udp) }.bytes();
        // The limit is for each CPU.
        pin_thread(sched_getcpu().unwrap());
        for now in [0, 1 << 31, u32::MAX - 90, 3 << 30] {
            node.set_clock(now - now % time::seconds(1) + time::seconds(1) / 2);
            node.stop_clock();
            let mut outcomes = (0..100_000).map(|_| node.run(Hook::In(UPLINK), &datagram));
            let unanswered = outcomes.find(|outcome| outcome.verdict == Verdict::Drop);
            unanswered.expect("every datagram was answered").assert_dropped(Reason::TTL_EXPIRED);
            node.skip(2);
            node.run(Hook::In(UPLINK), &datagram).rejection(Reason::TTL_EXPIRED);
        }
    });
}
