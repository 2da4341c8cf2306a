//! Which flows make room when the table is full.

use std::ops::Range;

use shunt_common::{
    conntrack::{State, TCP_QUOTA},
    report::Reason,
    wire::Proto,
};
use shunt_services::Protocol::{self, Tcp, Udp};

use crate::{harness::*, *};

const FLOWS: u16 = 400;
const NEW_FLOWS: u16 = 200;

fn with_a_small_table(protocol: Protocol, mut test: impl FnMut(&mut Node)) {
    each_family(|node| {
        node.limit_flows(FLOWS.into(), NEW_FLOWS.into());
        node.serve(&node.service_for(SNAT, protocol));
        test(node);
        node.assert_counts_are_right();
    });
}

fn connect_all(node: &mut Node, ports: Range<u16>, protocol: Protocol) -> Vec<Connection> {
    ports.map(|port| node.connect_from(port, SNAT, protocol)).collect()
}

fn open_all(node: &mut Node, ports: Range<u16>, protocol: Protocol) -> Vec<Connection> {
    ports.map(|port| node.open(port, SNAT, protocol)).collect()
}

fn evicted(node: &Node, proto: Proto, state: State) -> u64 {
    node.usage(proto).evicted[usize::from(state.0)]
}

#[test]
fn a_flood_evicts_only_the_oldest_unanswered_flows_and_is_counted() {
    with_a_small_table(Tcp, |node| {
        let live = connect_all(node, 1..100, Tcp);
        let flood = open_all(node, 1000..3000, Tcp);
        assert_eq!(evicted(node, Proto::TCP, State::OPENING), u64::from(2000 - NEW_FLOWS));
        live.iter().for_each(|connection| node.assert_carries(connection));
        flood[flood.len() - usize::from(NEW_FLOWS)..].iter().for_each(|connection| node.establish(connection));
        node.run(Hook::In(UPLINK), &flood[0].reply().bytes()).assert_untouched(&[]);
    });
}

#[test]
fn closed_flows_go_before_unanswered_and_idle_ones() {
    // Their tickets are in the first queue, or have moved on to the live one.
    for age in [0, 100] {
        with_a_small_table(Tcp, |node| {
            let doomed = connect_all(node, 1..300, Tcp);
            node.idle_for(age);
            doomed.iter().for_each(|connection| node.close(connection));
            let (idle, waiting) = (connect_all(node, 300..400, Tcp), open_all(node, 400..450, Tcp));
            for port in 1000..4000 {
                let connection = node.connect_from(port, SNAT, Tcp);
                node.close(&connection);
            }
            assert!(node.usage(Proto::TCP).total() <= i32::from(FLOWS) + 50);
            assert_eq!(evicted(node, Proto::TCP, State::OPENING), 0);
            assert!(evicted(node, Proto::TCP, State::CLOSED) > 2900);
            idle.iter().for_each(|connection| node.assert_carries(connection));
            waiting.iter().for_each(|connection| node.establish(connection));
        });
    }
}

#[test]
fn a_table_full_of_live_flows_turns_a_new_one_away_until_one_closes() {
    with_a_small_table(Tcp, |node| {
        let full = |node: &Node| node.counters().table_full[TCP_QUOTA as usize];
        let (before, live) = (full(node), connect_all(node, 1..FLOWS + 1, Tcp));
        let syn = node.first_packet(40_000, SNAT, Tcp);
        node.run(Hook::In(UPLINK), &syn.bytes()).assert_dropped(Reason::TABLE_FULL);
        assert_eq!(full(node), before + 1);
        live.iter().for_each(|connection| node.assert_carries(connection));

        node.close(&live[200]);
        node.connect_from(40_000, SNAT, Tcp);
        // UDP has a quota of its own.
        node.connect(SNAT, Udp);
    });
}

#[test]
fn tcp_takes_no_room_from_udp_flows_that_wait_for_an_answer() {
    with_a_small_table(Udp, |node| {
        let waiting = open_all(node, 1..41, Udp);
        let mut both = node.service_for(SNAT, Udp);
        both.ports.extend(node.service_for(SNAT, Tcp).ports);
        node.serve(&both);
        open_all(node, 1000..2000, Tcp);
        connect_all(node, 2000..2300, Tcp);
        waiting.iter().for_each(|flow| drop(node.carry(flow, &flow.reply())));
    });
}

#[test]
fn finished_udp_exchanges_go_before_questions_that_wait() {
    with_a_small_table(Udp, |node| {
        let waiting = open_all(node, 1..41, Udp);
        for round in 1..9 {
            connect_all(node, 1000 * round..1000 * round + 150, Udp);
            node.skip(3);
        }
        assert!(evicted(node, Proto::UDP, State::ANSWERED) > 700);
        waiting.iter().for_each(|flow| drop(node.carry(flow, &flow.reply())));
    });
}

#[test]
fn a_one_way_stream_keeps_its_port_through_a_flood() {
    with_a_small_table(Udp, |node| {
        let streams = open_all(node, 1..11, Udp);
        for round in 10..50 {
            node.skip(1);
            streams.iter().for_each(|flow| drop(node.carry(flow, &flow.request())));
            open_all(node, 100 * round..100 * round + 50, Udp);
        }
        assert!(evicted(node, Proto::UDP, State::OPENING) > 0);
    });
}

#[test]
fn forged_handshakes_at_a_dsr_entry_node_push_out_no_connection() {
    with_a_small_table(Tcp, |node| {
        let live = connect_all(node, 1..100, Tcp);
        node.serve(&node.dsr_service(Tcp, &[REMOTE_POD], "random"));
        for index in 0..3000 {
            let syn = Packet { src: nth_client(node.family, index), ..node.first_packet(0, SNAT, Tcp) };
            let ack = Packet { transport: ongoing(Tcp, ACK, CLIENT_SEQ, 1), ..syn.clone() };
            for packet in [syn, ack] {
                assert_eq!(node.run(Hook::In(UPLINK), &packet.bytes()).verdict, Verdict::Redirect);
            }
        }
        assert_eq!(node.usage(Proto::TCP).count(State::ASSUMED), i32::from(FLOWS / 2));
        node.serve(&node.service_for(SNAT, Tcp));
        let later = connect_all(node, 100..190, Tcp);
        live.iter().chain(&later).for_each(|connection| node.assert_carries(connection));
    });
}
