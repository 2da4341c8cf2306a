//! Builds IP packets. Every checksum comes from etherparse or the crc crate, never from shunt's own arithmetic.

use std::net::{IpAddr, SocketAddr};

use etherparse::{Icmpv4Type, Icmpv6Type, Ipv4Header, TcpHeader, UdpHeader};
use shunt_services::Protocol;

pub const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;

pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const DESTINATION_OPTIONS: u8 = 60;

pub const CRC32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp {
        flags: u8,
        seq: u32,
        ack: u32,
        options: Vec<u8>,
    },
    Udp {
        has_checksum: bool,
    },
    Sctp {
        tag: u32,
    },
    /// An error, whose payload is the quote. It has no ports.
    Icmp {
        kind: u8,
        code: u8,
        rest: u32,
    },
}

impl Transport {
    pub const UDP: Self = Self::Udp { has_checksum: true };

    pub fn tcp(flags: u8, seq: u32, ack: u32) -> Self {
        Self::Tcp { flags, seq, ack, options: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub src: SocketAddr,
    pub dst: SocketAddr,
    pub ttl: u8,
    pub tos: u8,
    pub id: u16,
    /// For IPv4.
    pub options: Vec<u8>,
    /// For IPv6: each header's type, and what follows its first two bytes.
    pub extensions: Vec<(u8, Vec<u8>)>,
    pub transport: Transport,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn new(src: SocketAddr, dst: SocketAddr, transport: Transport) -> Self {
        let (options, extensions, payload) = Default::default();
        Self { src, dst, ttl: 64, tos: 0, id: 0, options, extensions, transport, payload }
    }

    pub fn between(&self, src: SocketAddr, dst: SocketAddr) -> Self {
        Self { src, dst, ..self.clone() }
    }

    pub fn after_hops(self, hops: u8) -> Self {
        Self { ttl: self.ttl - hops, ..self }
    }

    pub fn carrying(self, len: usize) -> Self {
        Self { payload: (0..len).map(|at| (at % 251 + 1) as u8).collect(), ..self }
    }

    /// With the payload that makes the whole packet `len` bytes long.
    pub fn sized(self, len: usize) -> Self {
        let headers = self.bytes().len() - self.payload.len();
        self.carrying(len - headers)
    }

    /// With eight bytes of IPv4 options, or an IPv6 header of as many.
    pub fn with_options(self) -> Self {
        let (router_alert, padding) = (vec![0x94, 4, 0, 0, 1, 1, 1, 0], vec![1, 4, 0, 0, 0, 0]);
        Self { options: router_alert, extensions: vec![(DESTINATION_OPTIONS, padding)], ..self }
    }

    /// The error that `sender` would send about this packet, quoting at most `len` bytes.
    pub fn error(&self, sender: IpAddr, (kind, code, rest): (u8, u8, u32), len: usize) -> Self {
        let error = Self::new((sender, 0).into(), (self.src.ip(), 0).into(), Transport::Icmp { kind, code, rest });
        Self { payload: self.bytes().into_iter().take(len).collect(), ..error }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.with_ip_header(&self.transport_bytes(), None)
    }

    /// Cut into pieces of `len` bytes after their IP headers, and a last one.
    pub fn fragments(&self, len: usize) -> Vec<Vec<u8>> {
        self.fragments_with_id(len, self.id.into())
    }

    pub fn fragments_with_id(&self, len: usize, id: u32) -> Vec<Vec<u8>> {
        let whole = self.transport_bytes();
        let piece =
            |(index, piece)| self.with_ip_header(piece, Some((index * len, (index + 1) * len < whole.len(), id)));
        whole.chunks(len).enumerate().map(piece).collect()
    }

    /// The length of the IP header, with its options or extension headers.
    pub fn ip_len(&self) -> usize {
        self.with_ip_header(&[], None).len()
    }

    fn protocol_number(&self) -> u8 {
        match self.transport {
            Transport::Tcp { .. } => 6,
            Transport::Udp { .. } => 17,
            Transport::Sctp { .. } => 132,
            Transport::Icmp { .. } if self.src.is_ipv4() => 1,
            Transport::Icmp { .. } => 58,
        }
    }

    fn with_ip_header(&self, body: &[u8], fragment: Option<(usize, bool, u32)>) -> Vec<u8> {
        match Addresses::of(self.src.ip(), self.dst.ip()) {
            Addresses::V4(src, dst) => {
                let mut header = Ipv4Header::new(0, self.ttl, self.protocol_number().into(), src, dst).unwrap();
                header.options = self.options[..].try_into().unwrap();
                header.set_payload_len(body.len()).unwrap();
                (header.dscp, header.ecn) = ((self.tos >> 2).try_into().unwrap(), (self.tos & 3).try_into().unwrap());
                let (offset, more, id) = fragment.unwrap_or((0, false, self.id.into()));
                (header.identification, header.dont_fragment, header.more_fragments) =
                    (id as u16, fragment.is_none(), more);
                header.fragment_offset = (offset as u16 / 8).try_into().unwrap();
                header.header_checksum = header.calc_header_checksum();
                [&header.to_bytes(), body].concat()
            }
            Addresses::V6(src, dst) => {
                let place = |offset, more| (offset as u16 | u16::from(more)).to_be_bytes();
                let fragment =
                    fragment.map(|(at, more, id)| (FRAGMENT, [&place(at, more)[..], &id.to_be_bytes()].concat()));
                let (mut next, mut rest) = (self.protocol_number(), body.to_vec());
                for (kind, content) in self.extensions.iter().chain(&fragment).rev() {
                    (next, rest) = (*kind, [&[next, (content.len() / 8) as u8][..], content, &rest].concat());
                }
                let first = (6 << 28 | u32::from(self.tos) << 20 | u32::from(self.id)).to_be_bytes();
                [&first[..], &(rest.len() as u16).to_be_bytes(), &[next, self.ttl], &src, &dst, &rest].concat()
            }
        }
    }

    fn transport_bytes(&self) -> Vec<u8> {
        let (addresses, payload) = (Addresses::of(self.src.ip(), self.dst.ip()), &self.payload[..]);
        let (source_port, destination_port) = (self.src.port(), self.dst.port());
        let header = match self.transport {
            Transport::Tcp { flags, seq, ack, ref options } => {
                let mut tcp = TcpHeader::new(source_port, destination_port, seq, 0xfaf0);
                [tcp.fin, tcp.syn, tcp.rst, tcp.ack] = [FIN, SYN, RST, ACK].map(|flag| flags & flag != 0);
                tcp.acknowledgment_number = ack;
                tcp.set_options_raw(options).unwrap();
                tcp.checksum = addresses.tcp_checksum(&tcp, payload);
                tcp.to_bytes().to_vec()
            }
            Transport::Udp { has_checksum } => {
                let mut udp =
                    UdpHeader { source_port, destination_port, length: 8 + payload.len() as u16, checksum: 0 };
                udp.checksum = if has_checksum { addresses.udp_checksum(&udp, payload) } else { 0 };
                udp.to_bytes().to_vec()
            }
            Transport::Sctp { tag } => {
                let start =
                    [&source_port.to_be_bytes()[..], &destination_port.to_be_bytes(), &tag.to_be_bytes()].concat();
                let crc = CRC32C.checksum(&[&start[..], &[0; 4], payload].concat());
                [&start[..], &crc.to_le_bytes()].concat()
            }
            Transport::Icmp { kind, code, rest } => {
                let checksum = addresses.icmp_checksum(kind, code, rest, payload);
                [&[kind, code][..], &checksum.to_be_bytes(), &rest.to_be_bytes()].concat()
            }
        };
        [&header, payload].concat()
    }
}

/// A source and a destination, as a pseudo-header has them.
#[derive(Clone, Copy)]
pub(super) enum Addresses {
    V4([u8; 4], [u8; 4]),
    V6([u8; 16], [u8; 16]),
}

impl Addresses {
    pub fn of(src: IpAddr, dst: IpAddr) -> Self {
        match (src, dst) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => Self::V4(src.octets(), dst.octets()),
            (IpAddr::V6(src), IpAddr::V6(dst)) => Self::V6(src.octets(), dst.octets()),
            _ => panic!("{src} and {dst} are of two families"),
        }
    }

    pub fn tcp_checksum(self, header: &TcpHeader, payload: &[u8]) -> u16 {
        match self {
            Self::V4(src, dst) => header.calc_checksum_ipv4_raw(src, dst, payload).unwrap(),
            Self::V6(src, dst) => header.calc_checksum_ipv6_raw(src, dst, payload).unwrap(),
        }
    }

    pub fn udp_checksum(self, header: &UdpHeader, payload: &[u8]) -> u16 {
        match self {
            Self::V4(src, dst) => header.calc_checksum_ipv4_raw(src, dst, payload).unwrap(),
            Self::V6(src, dst) => header.calc_checksum_ipv6_raw(src, dst, payload).unwrap(),
        }
    }

    pub fn icmp_checksum(self, type_u8: u8, code_u8: u8, rest: u32, payload: &[u8]) -> u16 {
        let bytes5to8 = rest.to_be_bytes();
        match self {
            Self::V4(..) => Icmpv4Type::Unknown { type_u8, code_u8, bytes5to8 }.calc_checksum(payload),
            Self::V6(src, dst) => {
                Icmpv6Type::Unknown { type_u8, code_u8, bytes5to8 }.calc_checksum(src, dst, payload).unwrap()
            }
        }
    }
}
