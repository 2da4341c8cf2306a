//! Later fragments have no ports, and must follow their first.

use shunt_common::report::Reason;
use shunt_services::Protocol;

use crate::{harness::*, *};

const PIECE: usize = 64;

#[track_caller]
fn carry_in_pieces(node: &mut Node, connection: &Connection, packet: &Packet, len: usize) {
    let (leg, expected) = connection.translation(packet);
    let pieces = packet.fragments(len);
    assert!(pieces.len() > 1);
    for (piece, expected) in pieces.iter().zip(expected.fragments(len)) {
        node.cross(leg.hooks, piece).assert_is(leg.verdict, &expected);
    }
}

#[test]
fn every_tail_size_is_translated_both_ways() {
    for (way, protocol) in WAYS.map(|way| (way, Protocol::Udp)).into_iter().chain([(SNAT, Protocol::Tcp)]) {
        each_family(|node| {
            let connection = node.connect(way, protocol);
            for (tail, packet) in
                (1..=PIECE).flat_map(|tail| [(tail, connection.request()), (tail, connection.reply())])
            {
                let len = packet.ip_len() + 2 * PIECE + tail;
                carry_in_pieces(node, &connection, &Packet { id: tail as u16, ..packet.sized(len) }, PIECE);
            }
        });
    }
}

#[test]
fn fragments_may_be_tiny_or_full_and_may_have_options() {
    each_family(|node| {
        let connection = node.connect(SNAT, Protocol::Udp);
        carry_in_pieces(node, &connection, &connection.request().carrying(30), 8);
        carry_in_pieces(node, &connection, &connection.request().with_options().carrying(200), PIECE);
        carry_in_pieces(node, &connection, &connection.request().carrying(65_000), 1448);
    });
}

#[test]
fn a_fragmented_datagram_can_start_a_flow() {
    each_family(|node| {
        node.serve(&node.service_for(FROM_POD, Protocol::Udp));
        let first = node.first_packet(40_000, FROM_POD, Protocol::Udp).carrying(200);
        let expected = first.between(first.src, node.at(REMOTE_POD, BACKEND_PORT));
        for (piece, expected) in first.fragments(PIECE).iter().zip(expected.fragments(PIECE)) {
            node.cross(FROM_POD.there.hooks, piece).assert_is(Verdict::Pass, &expected);
        }
    });
}

#[test]
fn interleaved_datagrams_keep_to_their_own_backends() {
    each_family(|node| {
        let to_spare = Way { backend: SPARE_POD, ..SNAT };
        let one = node.connect(SNAT, Protocol::Udp);
        // The first backend still serves its flow, but takes no new one.
        let mut service = node.service(Protocol::Udp, &[REMOTE_POD, SPARE_POD]);
        service.ports[0].endpoints[0].in_cluster_set = shunt_services::Selection::Terminating;
        node.serve(&service);
        let other = node.connect_from(40_001, to_spare, Protocol::Udp);
        for index in [0, 3, 1, 2] {
            for (id, connection) in [(1, one), (2, other)] {
                let packet = Packet { id, ..connection.request().carrying(200) };
                let expected = &connection.translation(&packet).1.fragments(PIECE)[index];
                node.run(Hook::In(UPLINK), &packet.fragments(PIECE)[index]).assert_is(Verdict::Redirect, expected);
            }
        }
    });
}

#[test]
fn a_reused_id_does_not_draw_another_datagram_into_the_flow() {
    each_family(|node| {
        let connection = node.connect(SNAT, Protocol::Udp);
        let ours = connection.request().carrying(200);
        carry_in_pieces(node, &connection, &ours, PIECE);
        for piece in ours.between(ours.src, node.at(LOAD_BALANCER, 9)).fragments(PIECE) {
            node.run(Hook::In(UPLINK), &piece).assert_untouched(&[]);
        }
    });
}

#[test]
fn a_fragment_before_its_first_is_not_misread_as_having_ports() {
    each_family(|node| {
        let connection = node.connect(SNAT, Protocol::Udp);
        let request = connection.request();
        let lookalike = request.bytes()[request.ip_len()..].to_vec();
        let pieces = Packet { payload: lookalike, ..request }.fragments(8);
        node.run(Hook::In(UPLINK), &pieces[1]).assert_untouched(&[]);
    });
}

#[test]
fn a_first_fragment_must_hold_the_whole_tcp_header() {
    each_family(|node| {
        let connection = node.connect(SNAT, Protocol::Tcp);
        for len in [8, 16] {
            let pieces = connection.request().carrying(10).fragments(len);
            node.run(Hook::In(UPLINK), &pieces[0]).assert_untouched(&[Reason::MALFORMED]);
            node.run(Hook::In(UPLINK), &pieces[1]).assert_untouched(&[]);
        }
    });
}

#[test]
fn fragmented_sctp_is_carried_if_its_first_fragment_shows_its_length() {
    let chunk = |len: usize| {
        let mut bytes = [&[0, 3][..], &(len as u16).to_be_bytes(), &vec![7; len - 4]].concat();
        bytes.resize(len.next_multiple_of(4), 0);
        bytes
    };
    each_family(|node| {
        let connection = node.connect(FROM_POD, Protocol::Sctp);
        let with_chunks = |lengths: &[usize]| Packet {
            payload: lengths.iter().flat_map(|&len| chunk(len)).collect(),
            ..connection.request()
        };
        for lengths in [&[200][..], &[201], &[16, 150]] {
            carry_in_pieces(node, &connection, &with_chunks(lengths), PIECE);
        }
        // The first chunk ends with the fragment, so nothing says how much follows.
        let first = &with_chunks(&[PIECE - 12, 100]).fragments(PIECE)[0];
        node.cross(FROM_POD.there.hooks, first).assert_dropped(Reason::SCTP_FRAGMENT);

        // With the same ports, the checksum stays as it is.
        let way = Way { frontend: (CLUSTER_IP, BACKEND_PORT), ..FROM_POD };
        let mut service = node.service_for(way, Protocol::Sctp);
        service.ports[0].frontends[0].address.set_port(BACKEND_PORT);
        node.serve(&service);
        let connection = node.connect_from(40_001, way, Protocol::Sctp);
        carry_in_pieces(node, &connection, &connection.request().carrying(200), PIECE);
    });
}
