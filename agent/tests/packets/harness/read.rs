//! Reads an IP packet with etherparse, and checks its lengths and checksums.

use std::net::SocketAddr;

use etherparse::{IpNumber, IpSlice, TcpHeader, UdpHeader};

use super::{CRC32C, Transport, packet::Addresses};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Read {
    pub src: SocketAddr,
    pub dst: SocketAddr,
    pub transport: Transport,
    pub payload: Vec<u8>,
}

/// Fails for what its receiver would discard.
pub fn read(packet: &[u8]) -> anyhow::Result<Read> {
    let ip = IpSlice::from_slice(packet)?;
    anyhow::ensure!(!ip.is_fragmenting_payload(), "it is a fragment");
    if let Some(header) = ip.ipv4().map(|ip| ip.header().to_header()) {
        anyhow::ensure!(header.header_checksum == header.calc_header_checksum(), "the IP checksum is wrong");
    }
    let (addresses, body) = (Addresses::of(ip.source_addr(), ip.destination_addr()), ip.payload().payload);
    let word = |at: usize| u32::from_be_bytes(body[at..at + 4].try_into().unwrap());
    let (transport, payload, is_sound) = match ip.payload_ip_number() {
        IpNumber::TCP => {
            let (tcp, payload) = TcpHeader::from_slice(body)?;
            let (seq, ack, options) = (tcp.sequence_number, tcp.acknowledgment_number, tcp.options.to_vec());
            let is_sound = tcp.checksum == addresses.tcp_checksum(&tcp, payload);
            (Transport::Tcp { flags: body[13], seq, ack, options }, payload, is_sound)
        }
        IpNumber::UDP => {
            let (udp, payload) = UdpHeader::from_slice(body)?;
            anyhow::ensure!(usize::from(udp.length) == body.len(), "the UDP length is wrong");
            let is_sound = [0, addresses.udp_checksum(&udp, payload)].contains(&udp.checksum);
            (Transport::Udp { has_checksum: udp.checksum != 0 }, payload, is_sound)
        }
        IpNumber::SCTP if body.len() >= 12 => {
            let crc = CRC32C.checksum(&[&body[..8], &[0; 4], &body[12..]].concat());
            (Transport::Sctp { tag: word(4) }, &body[12..], body[8..12] == crc.to_le_bytes())
        }
        IpNumber::ICMP | IpNumber::IPV6_ICMP if body.len() >= 8 => {
            let (kind, code, rest) = (body[0], body[1], word(4));
            let checksum = addresses.icmp_checksum(kind, code, rest, &body[8..]);
            (Transport::Icmp { kind, code, rest }, &body[8..], word(0) as u16 == checksum)
        }
        other => anyhow::bail!("{} bytes of {other:?} cannot be read", body.len()),
    };
    anyhow::ensure!(is_sound, "the checksum of {transport:?} is wrong");
    let ports = if matches!(transport, Transport::Icmp { .. }) { 0 } else { word(0) };
    let (src, dst) = ((ip.source_addr(), (ports >> 16) as u16).into(), (ip.destination_addr(), ports as u16).into());
    Ok(Read { src, dst, transport, payload: payload.to_vec() })
}
