//! Later fragments have no ports, and must follow their first.

use std::collections::BTreeSet;

use etherparse::IpHeaders;
use shunt_common::report::Reason;
use shunt_services::Protocol;

use crate::{harness::*, *};

const PIECE: usize = 64;

fn id_of(fragment: &[u8]) -> u32 {
    match IpHeaders::from_slice(fragment).unwrap().0 {
        IpHeaders::Ipv4(header, _) => header.identification.into(),
        IpHeaders::Ipv6(_, extensions) => extensions.fragment.unwrap().identification,
    }
}

/// Returns the id that the fragments leave with, which only SNAT may change.
#[track_caller]
fn carry_in_pieces(node: &mut Node, connection: &Connection, packet: &Packet, len: usize) -> u32 {
    let (leg, expected) = connection.translation(packet);
    let outcomes: Vec<_> = packet.fragments(len).iter().map(|piece| node.cross(leg.hooks, piece)).collect();
    assert!(outcomes.len() > 1);
    let is_masqueraded = packet.src == connection.client && expected.src.ip() != packet.src.ip();
    let id = if is_masqueraded { id_of(&outcomes[0].packet) } else { packet.id.into() };
    for (outcome, expected) in outcomes.iter().zip(expected.fragments_with_id(len, id)) {
        outcome.assert_is(leg.verdict, &expected);
    }
    id
}

#[test]
fn two_clients_fragments_never_share_an_id_after_snat() {
    for way in [SNAT, DIRECT_MASQUERADED, RELEASED_MASQUERADE] {
        each_family(|node| {
            let one = node.connect(way, Protocol::Udp);
            let other = node.connect_from(40_000, Way { client: OTHER_CLIENT, ..way }, Protocol::Udp);
            let mut carry = |flow: &Connection| carry_in_pieces(node, flow, &flow.request().carrying(200), PIECE);
            let ids: BTreeSet<u32> = [one, other].repeat(500).iter().map(&mut carry).collect();
            assert_eq!(ids.len(), 1000);
        });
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
        node.serve(&node.service_for(DIRECT, Protocol::Udp));
        let first = node.first_packet(40_000, DIRECT, Protocol::Udp).carrying(200);
        let expected = first.between(first.src, node.at(LOCAL_POD, BACKEND_PORT)).after_hops(1);
        for (piece, expected) in first.fragments(PIECE).iter().zip(expected.fragments(PIECE)) {
            node.cross(DIRECT.there.hooks, piece).assert_is(Verdict::Redirect, &expected);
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
        let mut snat_ids = [None; 2];
        for index in [0, 3, 1, 2] {
            for ((id, connection), snat_id) in [(1, one), (2, other)].into_iter().zip(&mut snat_ids) {
                let packet = Packet { id, ..connection.request().carrying(200) };
                let outcome = node.run(Hook::In(UPLINK), &packet.fragments(PIECE)[index]);
                let snat_id = *snat_id.get_or_insert(id_of(&outcome.packet));
                let expected = connection.translation(&packet).1.fragments_with_id(PIECE, snat_id);
                outcome.assert_is(Verdict::Redirect, &expected[index]);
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
        let connection = node.connect(DIRECT, Protocol::Sctp);
        let with_chunks = |lengths: &[usize]| Packet {
            payload: lengths.iter().flat_map(|&len| chunk(len)).collect(),
            ..connection.request()
        };
        for lengths in [&[200][..], &[201], &[16, 150]] {
            carry_in_pieces(node, &connection, &with_chunks(lengths), PIECE);
        }
        // The first chunk ends with the fragment, so nothing says how much follows.
        let first = &with_chunks(&[PIECE - 12, 100]).fragments(PIECE)[0];
        node.cross(DIRECT.there.hooks, first).assert_dropped(Reason::SCTP_FRAGMENT);

        // With the same ports, the checksum stays as it is.
        let way = Way { frontend: (LOAD_BALANCER, BACKEND_PORT), ..DIRECT };
        let mut service = node.service_for(way, Protocol::Sctp);
        service.ports[0].frontends[1].address.set_port(BACKEND_PORT);
        node.serve(&service);
        let connection = node.connect_from(40_001, way, Protocol::Sctp);
        carry_in_pieces(node, &connection, &connection.request().carrying(200), PIECE);
    });
}
