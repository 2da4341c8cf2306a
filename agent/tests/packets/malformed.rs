//! A packet that cannot be read is passed on untouched or dropped, with a counted reason. It is never misread.

use fastrand::Rng;
use shunt_common::{netfilter::Directive, report::Reason};
use shunt_services::{Family, Protocol};

use crate::{harness::*, icmp::port_unreachable, *};

/// Makes the IP header agree with the packet's length.
fn with_true_length(mut packet: Vec<u8>) -> Vec<u8> {
    let (at, len) = if packet[0] >> 4 == 4 { (2, packet.len()) } else { (4, packet.len() - 40) };
    packet[at..at + 2].copy_from_slice(&(len as u16).to_be_bytes());
    packet
}

/// A packet with every kind of header: IP options, and TCP options.
fn elaborate(packet: Packet) -> Packet {
    let mut packet = packet.with_options().carrying(9);
    if let Transport::Tcp { options, .. } = &mut packet.transport {
        *options = vec![1; 8];
    }
    packet
}

#[test]
fn every_truncation_is_counted_and_untouched() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        let left = connection.translation(&connection.request()).1;
        let error = left.error(ROUTER.ip(node.family), port_unreachable(node.family), 999);
        let encapsulated = node.encapsulated_for_here(&connection.request().bytes());
        let first = node.first_packet(40_001, SNAT, protocol);
        for packet in [elaborate(first), elaborate(connection.request()), connection.reply(), error, encapsulated] {
            let bytes = packet.bytes();
            for len in node.basic_header_len()..bytes.len() {
                for hook in [Hook::In(UPLINK), Hook::Out(UPLINK)] {
                    node.run(hook, &bytes[..len]).assert_untouched(&[Reason::MALFORMED]);
                }
            }
        }
    });
}

#[test]
fn a_packet_that_ends_within_its_headers_is_counted_and_untouched() {
    each_protocol(|node, protocol| {
        let packet = elaborate(node.connect(SNAT, protocol).request());
        let bytes = packet.bytes();
        for len in node.basic_header_len()..bytes.len() - packet.payload.len() {
            let short = with_true_length(bytes[..len].to_vec());
            node.run(Hook::In(UPLINK), &short).assert_untouched(&[Reason::MALFORMED]);
            // The missing bytes are there, but only as the frame's padding.
            node.run(Hook::In(UPLINK), &[&short, &bytes[len..]].concat()).assert_untouched(&[Reason::MALFORMED]);
        }
    });
}

#[test]
fn an_error_that_quotes_too_little_is_untouched() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        let left = connection.translation(&connection.request().with_options()).1;
        for len in 0..left.ip_len() + 4 {
            let error = left.error(ROUTER.ip(node.family), port_unreachable(node.family), len).bytes();
            for packet in [error.clone(), [&error, &left.bytes()[len..]].concat()] {
                let outcome = node.run(Hook::In(UPLINK), &packet);
                assert!(outcome.verdict == Verdict::Pass && !outcome.is_changed, "{len} bytes: {outcome:?}");
            }
        }
    });
}

#[test]
fn an_outer_header_around_part_of_a_packet_stays_on() {
    each_protocol(|node, protocol| {
        node.serve(&node.dsr_service(protocol, &[LOCAL_POD], "random"));
        let inner = elaborate(node.first_packet(40_000, SNAT, protocol)).bytes();
        let whole = node.encapsulated_for_here(&inner);
        // Up to here it could be any UDP packet.
        for len in 16..whole.payload.len() {
            let short = Packet { payload: whole.payload[..len].to_vec(), ..whole.clone() }.bytes();
            for packet in [short.clone(), [&short, &whole.payload[len..]].concat()] {
                let outcome = node.run(Hook::In(UPLINK), &packet);
                let is_unreadable = outcome.reasons == [Reason::DSR_UNREADABLE];
                outcome.assert_untouched(&[if is_unreadable { Reason::DSR_UNREADABLE } else { Reason::MALFORMED }]);
            }
        }
    });
}

#[test]
fn headers_that_contradict_themselves_are_counted_and_untouched() {
    each_family(|node| {
        let packet = node.connect(SNAT, Protocol::Tcp).request().carrying(8);
        let (bytes, data_offset) = (packet.bytes(), packet.ip_len() + 12);
        let first_bytes = (0..=u8::MAX).filter(|first| first >> 4 != bytes[0] >> 4 || (0x40..0x45).contains(first));
        let offsets = (0..5).chain(8..16).map(|words| (data_offset, words << 4));
        for (at, value) in first_bytes.map(|first| (0, first)).chain(offsets) {
            let mut bytes = bytes.clone();
            bytes[at] = value;
            node.run(Hook::In(UPLINK), &bytes).assert_untouched(&[Reason::MALFORMED]);
        }
    });
}

#[test]
fn an_ipv6_packet_cannot_pose_as_an_ipv4_flow() {
    in_family(Family::V4, |node| {
        let request = node.connect(SNAT, Protocol::Tcp).request();
        let [src, dst] = [request.src, request.dst].map(|end| format!("[::ffff:{}]:{}", end.ip(), end.port()));
        node.family = Family::V6;
        let packet = request.between(src.parse().unwrap(), dst.parse().unwrap());
        node.run(Hook::In(UPLINK), &packet.bytes()).assert_untouched(&[Reason::MALFORMED]);
    });
}

#[test]
fn six_extension_headers_are_read_and_seven_are_too_many() {
    in_family(Family::V6, |node| {
        let connection = node.connect(SNAT, Protocol::Tcp);
        let with =
            |count| Packet { extensions: vec![(DESTINATION_OPTIONS, vec![0; 6]); count], ..connection.request() };
        node.carry(&connection, &with(6));
        node.run(Hook::In(UPLINK), &with(7).bytes()).assert_untouched(&[Reason::MALFORMED]);
    });
}

#[test]
fn mutated_packets_are_never_lost_uncounted_nor_damaged() {
    let mut rng = Rng::with_seed(2);
    let (mut untouched, mut translated, mut sound) = (0, 0, 0);
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        let left = connection.translation(&connection.request()).1;
        let seeds = [
            elaborate(connection.request()),
            connection.reply().carrying(9),
            elaborate(node.first_packet(40_001, SNAT, protocol)),
            left.error(ROUTER.ip(node.family), port_unreachable(node.family), 999),
            node.encapsulated_for_here(&connection.request().bytes()),
        ];
        for seed in seeds.map(|seed| seed.bytes()).iter().cycle().take(2500) {
            let mut packet = seed.clone();
            for _ in 0..rng.usize(1..4) {
                let one = rng.usize(..packet.len());
                match rng.u8(..3) {
                    0 => packet[one] = rng.u8(..),
                    1 => packet[one] ^= 1 << rng.u8(..8),
                    // An even distance often leaves the checksums right.
                    _ => packet.swap(one, one - 2 * rng.usize(..=one / 2)),
                }
            }
            let outcome = node.run(Hook::In(UPLINK), &packet);
            let context = || format!("{} gave {outcome:?}", hex(&packet));
            if outcome.verdict == Verdict::Drop {
                assert_eq!(outcome.reasons.len(), 1, "{}", context());
            } else if !outcome.is_changed {
                assert_eq!(outcome.verdict, Verdict::Pass, "{}", context());
                untouched += 1;
            } else if outcome.directive == Directive::DROP {
                // Only the kernel's conntrack could know the inner packet's flow.
                assert!(outcome.verdict == Verdict::Pass && packet.ends_with(&outcome.packet), "{}", context());
            } else if !outcome.reasons.is_empty() {
                assert_eq!(outcome.verdict, Verdict::Redirect, "{}", context());
                outcome.read();
            } else {
                assert_eq!(outcome.packet.len(), packet.len(), "{}", context());
                assert_eq!(read(&outcome.packet).is_ok(), read(&packet).is_ok(), "{}", context());
                translated += 1;
                sound += usize::from(read(&packet).is_ok());
            }
        }
    });
    assert!(untouched > 1000 && translated > 1000 && sound > 100, "{untouched}, {translated} and {sound}");
}
