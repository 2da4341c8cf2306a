//! XDP forwards what has a shortcut, byte for byte as TC would, and leaves all else alone.

use shunt_common::time;
use shunt_services::Protocol::{Tcp, Udp};

use crate::{harness::*, shortcuts::warm, *};

const DRIVER: Hook = Hook::Driver(UPLINK);

#[test]
fn an_established_snat_flow_is_forwarded_both_ways() {
    for protocol in [Tcp, Udp] {
        each_family(|node| {
            let connection = warm(node, SNAT, protocol);
            node.skip(3);
            node.stop_clock();
            (0..2).for_each(|_| node.assert_carries(&connection));
            let before = node.counters().xdp_packets;
            for (len, packet) in (0..300).zip([connection.request(), connection.reply()].iter().cycle()) {
                let outcome = node.carry(&Connection { way: BY_XDP, ..connection }, &packet.clone().carrying(len));
                assert_eq!(outcome.macs, [UPLINK.neighbour_mac(), UPLINK.mac()]);
            }
            assert_eq!(node.counters().xdp_packets - before, 300);
        });
    }
}

#[test]
fn a_dsr_flow_is_encapsulated_as_by_tc() {
    each_family(|node| {
        node.stop_clock();
        node.serve(&node.dsr_service(Tcp, &[REMOTE_POD], "random"));
        let syn = node.first_packet(40_000, SNAT, Tcp);
        let data = Packet { transport: ongoing(Tcp, ACK, CLIENT_SEQ, BACKEND_SEQ), ..syn.clone() };
        [&syn, &data].into_iter().for_each(|packet| drop(node.run(Hook::In(UPLINK), &packet.bytes())));
        let sent = data.carrying(333).bytes();
        let by_xdp = node.run(DRIVER, &sent);
        node.next_generation();
        by_xdp.assert_is(Verdict::Redirect, &node.run(Hook::In(UPLINK), &sent).packet);
        assert_eq!(by_xdp.macs, [UPLINK.neighbour_mac(), UPLINK.mac()]);
    });
}

#[test]
fn a_dsr_datagram_that_netfilter_must_judge_again_goes_on_to_tc() {
    each_family(|node| {
        node.set_routing(RoutingFlags::empty());
        node.stop_clock();
        node.serve(&node.dsr_service(Udp, &[REMOTE_POD], "random"));
        let first = node.first_packet(40_000, SNAT, Udp);
        let datagram = first.bytes();
        node.enter(&first);
        // By now it is a stream.
        node.advance(time::seconds(3));
        node.enter(&first);
        node.advance(10);
        // This renews the shortcut, and not the admission.
        node.next_generation();
        let by_tc = node.run(Hook::In(UPLINK), &datagram);
        node.run(DRIVER, &datagram).assert_is(Verdict::Redirect, &by_tc.packet);
        node.advance(7);
        node.run(DRIVER, &datagram).assert_untouched(&[]);
    });
}

#[test]
fn all_else_goes_on_untouched() {
    each_family(|node| {
        let connection = warm(node, Way { backend: NARROW_POD, ..SNAT }, Tcp);
        let request = connection.request();
        let others = [
            node.first_packet(40_001, SNAT, Tcp),
            connection.client_segment(FIN | ACK, CLIENT_SEQ),
            connection.client_segment(RST, CLIENT_SEQ),
            request.clone().with_options(),
            request.clone().sized(NARROW_MTU + 1),
            Packet { ttl: 1, ..request.clone() },
            Packet { tos: 0x20, ..request.clone() },
        ];
        let fragments = request.clone().carrying(200).fragments(64);
        for bytes in others.iter().map(Packet::bytes).chain(fragments).chain([with_unfinished_checksum(&request)]) {
            node.run(DRIVER, &bytes).assert_untouched(&[]);
        }
        node.run(Hook::Driver(SECOND_UPLINK), &request.bytes()).assert_untouched(&[]);
        assert_eq!(node.run(DRIVER, &request.bytes()).verdict, Verdict::Redirect);
        node.next_generation();
        node.run(DRIVER, &request.bytes()).assert_untouched(&[]);

        let local = warm(node, Way { client: OTHER_CLIENT, ..DIRECT }, Tcp);
        node.run(DRIVER, &local.request().bytes()).assert_untouched(&[]);
    });
}

/// As a sender with checksum offload leaves a TCP segment: the field has only the sum of the pseudo-header.
fn with_unfinished_checksum(packet: &Packet) -> Vec<u8> {
    let (mut bytes, l4) = (packet.bytes(), packet.ip_len());
    let addresses = &bytes[if packet.src.is_ipv4() { 12 } else { 8 }..l4];
    let pseudo = etherparse::checksum::Sum16BitWords::new().add_slice(addresses).add_2bytes([0, 6]);
    let sum = !pseudo.add_2bytes(((bytes.len() - l4) as u16).to_be_bytes()).ones_complement();
    bytes[l4 + 16..][..2].copy_from_slice(&sum.to_ne_bytes());
    bytes
}
