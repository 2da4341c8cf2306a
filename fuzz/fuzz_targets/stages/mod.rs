//! The kernel programs' own parsing code, on bytes in memory.

#![allow(dead_code, reason = "later stages use the rest")]

#[path = "../../../ebpf/src/packet/frame.rs"]
mod frame;
#[path = "../../../ebpf/src/packet/geneve.rs"]
pub mod geneve;
#[path = "../../../ebpf/src/packet/headers.rs"]
pub mod headers;
#[path = "../../../ebpf/src/packet/parse.rs"]
mod parse;
#[path = "../../../ebpf/src/packet/stop.rs"]
mod stop;

use std::{net::IpAddr, ops::Deref};

use bytemuck::Pod;
use etherparse::{IpSlice, TcpHeaderSlice};
use frame::{Done, Frame, Refused};
use headers::{Flags, Packet};
use shunt_common::{
    flow::{Side, Tuple},
    wire::{Proto, ether_type},
};

/// An IP packet with no link header.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    pub bytes: &'a [u8],
    pub is_v6: bool,
    /// Its headers are in one piece, so that the parser's quick way applies.
    pub is_linear: bool,
}

impl Bytes<'_> {
    pub fn parse(self) -> Option<Packet> {
        let mut packet = Packet::blank();
        parse::packet(self, Side::INGRESS, 0, &mut packet).ok().map(|()| packet)
    }
}

impl Frame for Bytes<'_> {
    fn len(self) -> u32 {
        self.bytes.len() as u32
    }

    fn ether_type(self) -> u16 {
        ether_type(self.is_v6)
    }

    fn gso_size(self) -> u32 {
        0
    }

    fn peek<const COUNT: usize>(self, offset: u32) -> Option<impl Deref<Target = [u32; COUNT]>> {
        let bytes = self.bytes.get(offset as usize..)?.get(..4 * COUNT).filter(|_| self.is_linear)?;
        Some(Box::new(std::array::from_fn(|word| bytemuck::pod_read_unaligned(&bytes[4 * word..][..4]))))
    }

    fn read<T: Pod>(self, offset: u32) -> Option<T> {
        self.bytes.get(offset as usize..)?.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    fn read_into<const LEN: usize, T: Pod>(self, offset: u32, into: &mut T) -> Done {
        let bytes = self.bytes.get(offset as usize..).and_then(|rest| rest.get(..LEN)).ok_or(Refused)?;
        bytemuck::bytes_of_mut(into)[..LEN].copy_from_slice(bytes);
        Ok(())
    }
}

/// All that later stages act on, with offsets counted from the IP header.
pub fn summary(packet: &Packet) -> (Tuple, [u32; 3], [bool; 4]) {
    let flags =
        [Flags::OPENS, Flags::FIRST_FRAGMENT, Flags::LATER_FRAGMENT, Flags::ICMP_ERROR].map(|flag| packet.has(flag));
    (packet.tuple, [packet.ip.header_len(), packet.ip.total_len(), packet.l4_len], flags)
}

/// The headers that would be rewritten are inside the packet, and are those that etherparse finds.
pub fn check(packet: &Packet, frame: &[u8]) {
    let ip = &packet.ip;
    assert!(ip.l3 + 20 <= ip.l4 && ip.l4 + packet.l4_len <= ip.end && ip.end as usize <= frame.len());
    if packet.has(Flags::ICMP_ERROR) {
        return assert!(ip.l4 + 8 == packet.quoted.l3 && packet.quoted.l4 + 4 <= ip.end);
    }
    // It refuses some orders of extension headers that Linux takes.
    let Ok(theirs) = IpSlice::from_slice(&frame[ip.l3 as usize..]) else { return };
    let ours: [IpAddr; 2] = [packet.tuple.src.into(), packet.tuple.dst.into()];
    assert_eq!(ours, [theirs.source_addr(), theirs.destination_addr()]);
    if packet.has(Flags::FRAGMENT) {
        return;
    }
    let body = theirs.payload().payload;
    assert_eq!((packet.tuple.proto.0, &frame[ip.l4 as usize..ip.end as usize]), (theirs.payload_ip_number().0, body));
    assert_eq!(packet.tuple.ports().to_ne_bytes(), body[..4]);
    if packet.tuple.proto == Proto::TCP {
        let (tcp, segment) = (TcpHeaderSlice::from_slice(body).unwrap(), &packet.segment);
        let payload = (body.len() - tcp.slice().len()) as u32;
        assert_eq!(
            (segment.seq, segment.ack, segment.payload),
            (tcp.sequence_number(), tcp.acknowledgment_number(), payload)
        );
    }
}
