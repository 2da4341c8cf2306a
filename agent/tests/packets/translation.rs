//! Translation changes addresses, ports and checksums, and nothing else.

use fastrand::Rng;
use shunt_common::report::Reason;
use shunt_services::Protocol;

use crate::{harness::*, *};

fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // Runs of zeros and of ones are the edge cases of a ones' complement sum.
    match rng.u8(..8) {
        0 => {}
        1 => bytes.fill(0xff),
        _ => rng.fill(&mut bytes),
    }
    bytes
}

/// `packet`, with anything at all in the parts that are not translated.
fn vary(rng: &mut Rng, mut packet: Packet) -> Packet {
    (packet.ttl, packet.tos, packet.id) = (rng.u8(3..), rng.u8(..), rng.u16(..));
    if rng.bool() {
        let words = rng.usize(1..=10);
        packet.options = bytes(rng, 4 * words);
        for kind in [HOP_BY_HOP, ROUTING, DESTINATION_OPTIONS] {
            let len = 6 + 8 * rng.usize(..4);
            let mut content = bytes(rng, len);
            // A routing header has no segments left at its last stop.
            content[1] = 0;
            packet.extensions.extend(rng.bool().then_some((kind, content)));
        }
    }
    match &mut packet.transport {
        Transport::Tcp { options, .. } => {
            let words = rng.usize(..=10);
            *options = bytes(rng, 4 * words);
        }
        Transport::Udp { has_checksum } => *has_checksum = rng.u8(..4) != 0,
        _ => {}
    }
    let len = if rng.bool() { rng.usize(..16) } else { rng.usize(..1200) };
    Packet { payload: bytes(rng, len), ..packet }
}

#[test]
fn forward_then_reverse_translation_restores_any_packet() {
    let mut rng = Rng::with_seed(1);
    each_way(|node, way, protocol| {
        node.serve(&node.service_for(way, protocol));
        for step in 0..20 {
            // A driver may leave any header after the first in a page of its own.
            node.head_len = rng.bool().then(|| node.basic_header_len() + rng.usize(..24));
            let first = node.first_packet(step * 3000 + rng.u16(1..3000), way, protocol);
            let connection = node.open_with(&vary(&mut rng, first), way, protocol);
            node.establish(&connection);
            for _ in 0..3 {
                let request = vary(&mut rng, connection.request());
                let arrived = node.carry(&connection, &request).read();
                // The backend sends the very same packet back.
                let echo = node.cross(way.back.hooks, &request.between(arrived.dst, arrived.src).bytes());
                let restored = request.between(request.dst, request.src).after_hops(way.back.hops);
                echo.assert_is(way.back.verdict, &restored.bytes());
            }
        }
    });
}

#[test]
fn a_checksum_that_comes_to_zero_is_written_as_its_protocol_asks() {
    for (protocol, at, written) in [(Protocol::Udp, 6, [0xff; 2]), (Protocol::Tcp, 16, [0; 2])] {
        each_family(|node| {
            let connection = node.connect(SNAT, protocol);
            let checksum = |packet: &Packet| packet.bytes()[packet.ip_len() + at..][..2].to_vec();
            let blank = Packet { payload: vec![0; 2], ..connection.request() };
            // A packet that carries what its checksum would have been sums to zero.
            let zero_before = Packet { payload: checksum(&blank), ..blank.clone() };
            let zero_after = Packet { payload: checksum(&connection.translation(&blank).1), ..blank };
            assert_eq!(checksum(&zero_before), written);
            assert_eq!(checksum(&connection.translation(&zero_after).1), written);
            node.carry(&connection, &zero_before);
            node.carry(&connection, &zero_after);
        });
    }
}

#[test]
fn a_damaged_packet_stays_damaged() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        let request = connection.request().carrying(10);
        let [mut sent, mut expected] = [request.bytes(), connection.translation(&request).1.bytes()];
        for packet in [&mut sent, &mut expected] {
            *packet.last_mut().unwrap() ^= 1;
        }
        node.run(Hook::In(UPLINK), &sent).assert_is(Verdict::Redirect, &expected);
    });
}

#[test]
fn an_sctp_crc_that_the_device_will_compute_stays_zero() {
    each_family(|node| {
        let connection = node.connect(DIRECT, Protocol::Sctp);
        let request = connection.request().carrying(16);
        let [mut sent, mut expected] = [request.bytes(), connection.translation(&request).1.bytes()];
        for packet in [&mut sent, &mut expected] {
            packet[request.ip_len() + 8..][..4].fill(0);
        }
        node.run(Hook::In(UPLINK), &sent).assert_is(Verdict::Redirect, &expected);
    });
}

#[test]
fn ethernet_padding_is_no_part_of_the_packet() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        let padded = |packet: Packet| [packet.bytes(), vec![0xee; 7]].concat();
        let expected = padded(connection.translation(&connection.request()).1);
        node.run(Hook::In(UPLINK), &padded(connection.request())).assert_is(Verdict::Redirect, &expected);
    });
}

#[test]
fn a_hairpin_packet_is_addressed_back_to_its_pod() {
    each_protocol(|node, protocol| {
        let connection = node.connect(RELEASED_HAIRPIN, protocol);
        for packet in [connection.request(), connection.reply()] {
            assert_eq!(node.carry(&connection, &packet).macs, [LOCAL_POD_VETH.neighbour_mac(), LOCAL_POD_VETH.mac()]);
        }
    });
}

#[test]
fn replies_are_addressed_to_the_neighbour_that_the_client_last_came_by() {
    let moves: [(Way, &[Hook]); 2] =
        [(DIRECT, &[Hook::In(SECOND_UPLINK)]), (RELEASED_DNAT, &[Hook::In(SECOND_UPLINK), Hook::Out(LOCAL_POD_VETH)])];
    for (way, hooks) in moves {
        each_protocol(|node, protocol| {
            let mut connection = node.connect(way, protocol);
            connection.way.there.hooks = hooks;
            connection.way.back.verdict = Verdict::Redirect;
            node.carry(&connection, &connection.request());
            let reply = node.carry(&connection, &connection.reply());
            assert_eq!(reply.macs, [SECOND_UPLINK.neighbour_mac(), SECOND_UPLINK.mac()]);
        });
    }
}

#[test]
fn a_pod_that_forges_an_outside_client_does_not_draw_its_replies() {
    for way in [DIRECT, RELEASED_DNAT] {
        each_protocol(|node, protocol| {
            let connection = node.connect(way, protocol);
            node.run(Hook::In(CLIENT_POD_VETH), &connection.request().bytes()).assert_dropped(Reason::FORGED_SOURCE);
            node.carry(&connection, &connection.reply());
            let entries = node.table();
            assert_eq!(
                entries.iter().map(|(_, entry)| entry.rule.ifindex).collect::<Vec<_>>(),
                [u32::from(UPLINK.0); 2]
            );
        });
    }
}
