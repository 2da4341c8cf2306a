//! An ICMP error about a translated packet must quote what its receiver sent.

use shunt_common::report::Reason;
use shunt_services::{Family, Protocol};

use crate::{harness::*, *};

/// Type, code and the word after the checksum.
pub type Kind = (u8, u8, u32);

pub fn too_big(family: Family, mtu: usize) -> Kind {
    if family == Family::V4 { (3, 4, mtu as u32) } else { (2, 0, mtu as u32) }
}

pub fn port_unreachable(family: Family) -> Kind {
    if family == Family::V4 { (3, 3, 0) } else { (1, 4, 0) }
}

pub fn time_exceeded(family: Family) -> Kind {
    if family == Family::V4 { (11, 0, 0) } else { (3, 0, 0) }
}

/// Has `sender` complain of `sent` as it left the node, quoting `len` bytes.
#[track_caller]
fn assert_translated(
    node: &mut Node,
    connection: &Connection,
    sent: &Packet,
    sender: Option<Host>,
    kind: Kind,
    len: usize,
) {
    let is_request = sent.src == connection.client && sent.dst == connection.frontend;
    let (leg, left) = connection.translation(sent);
    let way_back = if is_request { connection.way.back } else { connection.way.there };
    let sender = sender.map_or(left.dst.ip(), |host| host.ip(node.family));
    // Where the far end's address is hidden, so is that of any router on its side.
    let shown_sender = if left.dst.ip() == sent.dst.ip() { sender } else { sent.dst.ip() };
    let mut expected = sent.clone().after_hops(leg.hops).error(shown_sender, kind, len).after_hops(way_back.hops);
    let error = left.error(sender, kind, len);
    // A CRC cannot be mended from part of its packet, and nobody checks a quoted one.
    if connection.protocol == Protocol::Sctp {
        let crc = (sent.ip_len() + 8).min(len)..(sent.ip_len() + 12).min(len);
        expected.payload[crc.clone()].copy_from_slice(&error.payload[crc]);
    }
    node.cross(way_back.hooks, &error.bytes()).assert_is(way_back.verdict, &expected.bytes());
}

#[test]
fn errors_are_translated_inside_and_out_in_both_directions() {
    each_way(|node, way, protocol| {
        let connection = node.connect(way, protocol);
        let parameter_problem = if node.family == Family::V4 { (12, 0, 9 << 24) } else { (4, 0, 6) };
        for sent in [connection.request().carrying(101), connection.reply().with_options().carrying(100)] {
            assert_translated(node, &connection, &sent, None, port_unreachable(node.family), 999);
            for kind in [too_big(node.family, 1300), time_exceeded(node.family), parameter_problem] {
                assert_translated(node, &connection, &sent, Some(ROUTER), kind, 999);
            }
        }
        node.assert_carries(&connection);
    });
}

#[test]
fn a_quote_may_end_anywhere_after_the_ports() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        let sent = connection.request().carrying(30);
        // Half a checksum field cannot be mended.
        let split_checksum = sent.ip_len() + if protocol == Protocol::Tcp { 17 } else { 7 };
        for len in (sent.ip_len() + 4..sent.bytes().len()).filter(|len| *len != split_checksum) {
            assert_translated(node, &connection, &sent, Some(ROUTER), too_big(node.family, 1300), len);
        }
    });
}

#[test]
fn an_error_about_a_first_packet_is_translated() {
    each_way(|node, way, protocol| {
        node.serve(&node.service_for(way, protocol));
        let first = node.first_packet(40_000, way, protocol).carrying(4);
        let connection = node.open_with(&first, way, protocol);
        assert_translated(node, &connection, &first, None, port_unreachable(node.family), 999);
    });
}

#[test]
fn a_quoted_udp_checksum_of_zero_stays_zero_and_no_other_becomes_it() {
    each_family(|node| {
        let connection = node.connect(SNAT, Protocol::Udp);
        let blank = Packet { payload: vec![0; 2], ..connection.request() };
        let sums_to_zero = Packet { payload: blank.bytes()[blank.ip_len() + 6..][..2].to_vec(), ..blank.clone() };
        for sent in [Packet { transport: Transport::Udp { has_checksum: false }, ..blank }, sums_to_zero] {
            assert_translated(node, &connection, &sent, None, port_unreachable(node.family), 999);
        }
    });
}

#[test]
fn an_error_about_a_first_fragment_is_translated() {
    each_family(|node| {
        let connection = node.connect(RELEASED_DNAT, Protocol::Udp);
        let (reply, kind) = (connection.reply().carrying(500), too_big(node.family, 1300));
        let about_piece = |packet: &Packet, index: usize| {
            let payload = packet.fragments(200).swap_remove(index);
            Packet { payload, ..packet.error(ROUTER.ip(node.family), kind, 0) }.bytes()
        };
        let left = connection.translation(&reply).1;
        let (first, later, expected) = (about_piece(&left, 0), about_piece(&left, 1), about_piece(&reply, 0));
        node.run(Hook::In(UPLINK), &first).assert_is(Verdict::Pass, &expected);
        node.run(Hook::In(UPLINK), &later).assert_untouched(&[]);
    });
}

#[test]
fn other_icmp_is_untouched() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        let (left, router) = (connection.translation(&connection.request()).1, ROUTER.ip(node.family));
        let unreachable = port_unreachable(node.family);
        let echo = left.error(router, (if node.family == Family::V4 { 8 } else { 128 }, 0, 0), 999);
        let about_another_flow = left.between(left.src, node.at(REMOTE_POD, 9)).error(router, unreachable, 999);
        let to_someone_else = Packet { dst: node.at(LOCAL_POD, 0), ..left.error(router, unreachable, 999) };
        for packet in [echo, about_another_flow, to_someone_else] {
            node.run(Hook::In(UPLINK), &packet.bytes()).assert_untouched(&[]);
        }
    });
}

#[test]
fn a_redirect_about_a_translated_flow_is_dropped() {
    in_family(Family::V4, |node| {
        let connection = node.connect(RELEASED_FROM_POD, Protocol::Tcp);
        let redirect = |packet: Packet| packet.error(NODE.ip(Family::V4), (5, 1, 0xc000_0202), 999).bytes();
        let left = connection.translation(&connection.request()).1;
        let direct = left.between(left.src, node.at(REMOTE_POD, 9));
        node.run(Hook::Out(CLIENT_POD_VETH), &redirect(left)).assert_dropped(Reason::ICMP_REDIRECT);
        node.run(Hook::Out(CLIENT_POD_VETH), &redirect(direct)).assert_untouched(&[]);
    });
}
