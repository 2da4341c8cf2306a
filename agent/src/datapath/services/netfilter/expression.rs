//! nftables' expressions, as netlink attributes. The numbers are those of `linux/netfilter/nf_tables.h`.
//!
//! A rule is a list of these. Each works on the first register, and is laid out as `nft` would, so that it can list and
//! reload the table.

use std::ops::{Add, RangeInclusive};

use ipnet::IpNet;
use shunt_common::wire::Proto;
use shunt_services::Family;

use super::sets::Set;
use crate::nfnetlink::{nested, number, text, value};

const FIRST_REGISTER: u32 = libc::NFT_REG32_00 as u32;
const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
// From `linux/netfilter/nf_nat.h`.
const NAT_PORTS_GIVEN: u32 = 1 << 1;
const NAT_FULLY_RANDOM: u32 = 1 << 4;

/// Some expressions. `+` joins them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Rule(pub Vec<u8>);

impl Add for Rule {
    type Output = Self;

    fn add(mut self, next: Self) -> Self {
        self.0.extend(next.0);
        self
    }
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Rule {
    Rule(nested(1, &[text(1, name), nested(2, attributes)]))
}

/// Attributes 1, 2, 3 and so on.
fn numbered(name: &str, numbers: &[u32]) -> Rule {
    expression(name, &Vec::from_iter((1..).zip(numbers).map(|(kind, one)| number(kind, *one))))
}

/// Something of a packet or its flow that a rule can read.
#[derive(Clone, Copy)]
pub enum Field {
    Meta(i32),
    Conntrack(i32),
    /// A field of the flow's first packet, with its length.
    Original(i32, u32),
    /// The same of its replies, as they arrive.
    Reply(i32, u32),
    Header {
        base: u32,
        at: u32,
        len: u32,
    },
}

pub const PRIORITY: Field = Field::Meta(libc::NFT_META_PRIORITY);
pub const MARK: Field = Field::Meta(libc::NFT_META_MARK);
pub const PROTOCOL: Field = Field::Meta(libc::NFT_META_L4PROTO);
pub const STATE: Field = Field::Conntrack(libc::NFT_CT_STATE);
pub const STATUS: Field = Field::Conntrack(libc::NFT_CT_STATUS);
pub const SOURCE_PORT: Field = Field::Header { base: TRANSPORT, at: 0, len: 2 };
pub const PORT: Field = Field::Header { base: TRANSPORT, at: 2, len: 2 };
pub const SEQUENCE: Field = Field::Header { base: TRANSPORT, at: 4, len: 4 };
pub const ORIGINAL_SOURCE_PORT: Field = Field::Original(libc::NFT_CT_PROTO_SRC, 2);
pub const ORIGINAL_PORT: Field = Field::Original(libc::NFT_CT_PROTO_DST, 2);
pub const BACKEND_PORT: Field = Field::Reply(libc::NFT_CT_PROTO_SRC, 2);
pub const DIRECTION: Field = Field::Conntrack(libc::NFT_CT_DIRECTION);

/// A family's addresses.
pub struct Addresses {
    pub source: Field,
    pub destination: Field,
    pub original_source: Field,
    pub original_destination: Field,
    pub backend: Field,
}

pub fn addresses(family: Family) -> Addresses {
    let (at, len, key) =
        if family == Family::V4 { (12, 4, libc::NFT_CT_SRC_IP) } else { (8, 16, libc::NFT_CT_SRC_IP6) };
    Addresses {
        source: Field::Header { base: NETWORK, at, len },
        destination: Field::Header { base: NETWORK, at: at + len, len },
        original_source: Field::Original(key, len),
        original_destination: Field::Original(key + 1, len),
        backend: Field::Reply(key, len),
    }
}

impl Field {
    pub fn load(self) -> Rule {
        self.load_into(FIRST_REGISTER)
    }

    fn load_into(self, register: u32) -> Rule {
        match self {
            Self::Meta(key) => numbered("meta", &[register, key as u32]),
            Self::Conntrack(key) => numbered("ct", &[register, key as u32]),
            Self::Original(key, _) | Self::Reply(key, _) => {
                let direction = [matches!(self, Self::Reply(..)).into()];
                expression("ct", &[number(1, register), number(2, key as u32), value(3, &direction)])
            }
            Self::Header { base, at, len } => numbered("payload", &[register, base, at, len]),
        }
    }

    fn registers(self) -> u32 {
        if let Self::Original(_, len) | Self::Reply(_, len) | Self::Header { len, .. } = self {
            len.div_ceil(4)
        } else {
            1
        }
    }

    pub fn is(self, bytes: &[u8]) -> Rule {
        self.load() + compare(true, bytes)
    }

    /// `bytes` are in network order.
    pub fn is_at_least(self, bytes: &[u8]) -> Rule {
        let operation = number(2, libc::NFT_CMP_GTE as u32);
        self.load() + expression("cmp", &[number(1, FIRST_REGISTER), operation, data(3, bytes)])
    }

    /// The bits of `mask` are as in `bits`.
    pub fn has(self, mask: u32, bits: u32) -> Rule {
        self.load() + keep(mask) + compare(true, &bits.to_ne_bytes())
    }

    pub fn has_any(self, mask: u32) -> Rule {
        self.load() + keep(mask) + compare(false, &[0; 4])
    }

    pub fn is_within(self, range: IpNet, is_within: bool) -> Rule {
        let (network, mask) = (octets(range.network()), octets(range.netmask()));
        self.load() + mask_and_xor(&mask, &vec![0; mask.len()]) + compare(is_within, &network)
    }
}

pub fn octets(ip: std::net::IpAddr) -> Vec<u8> {
    match ip {
        std::net::IpAddr::V4(v4) => v4.octets().into(),
        std::net::IpAddr::V6(v6) => v6.octets().into(),
    }
}

fn data(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[value(1, bytes)])
}

fn compare(is_equal: bool, bytes: &[u8]) -> Rule {
    expression("cmp", &[number(1, FIRST_REGISTER), number(2, (!is_equal).into()), data(3, bytes)])
}

fn mask_and_xor(mask: &[u8], xor: &[u8]) -> Rule {
    let (from, to) = (number(1, FIRST_REGISTER), number(2, FIRST_REGISTER));
    expression("bitwise", &[from, to, number(3, mask.len() as u32), data(4, mask), data(5, xor)])
}

pub fn keep(mask: u32) -> Rule {
    mask_and_xor(&mask.to_ne_bytes(), &[0; 4])
}

pub fn constant(bytes: &[u8]) -> Rule {
    expression("immediate", &[number(1, FIRST_REGISTER), data(2, bytes)])
}

pub fn random_below(count: u32) -> Rule {
    numbered("numgen", &[FIRST_REGISTER, count, libc::NFT_NG_RANDOM as u32])
}

fn nfproto(family: Family) -> u8 {
    (if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }) as u8
}

pub fn family(family: Family) -> Rule {
    Field::Meta(libc::NFT_META_NFPROTO).is(&[nfproto(family)])
}

pub fn protocol(proto: Proto) -> Rule {
    PROTOCOL.is(&[proto.0])
}

pub fn tcp_syn(is_set: bool) -> Rule {
    let flags = Field::Header { base: TRANSPORT, at: 13, len: 1 };
    protocol(Proto::TCP) + flags.load() + mask_and_xor(&[2], &[0]) + compare(!is_set, &[0])
}

pub fn echo_request(family: Family) -> Rule {
    let (proto, kind) = if family == Family::V4 { (Proto::ICMP, 8) } else { (Proto::ICMP6, 128) };
    protocol(proto) + Field::Header { base: TRANSPORT, at: 0, len: 1 }.is(&[kind])
}

/// A final `*` or `+` matches any ending.
pub fn arrives_by(pattern: &str, is_match: bool) -> Rule {
    let mut name = Vec::from(pattern.strip_suffix(['*', '+']).unwrap_or(pattern));
    name.resize(if name.len() == pattern.len() { libc::IFNAMSIZ } else { name.len().min(libc::IFNAMSIZ) }, 0);
    let device = Field::Meta(libc::NFT_META_IIFNAME);
    // Every device has a name.
    if name.is_empty() {
        device.load() + compare(!is_match, &[0; libc::IFNAMSIZ])
    } else {
        device.load() + compare(is_match, &name)
    }
}

/// Loads the fields side by side, as the key of a set.
pub fn key(fields: &[Field]) -> Rule {
    let load = |(rule, at), field: &Field| (rule + field.load_into(at), at + field.registers());
    fields.iter().fold((Rule::default(), FIRST_REGISTER), load).0
}

pub fn is_in(set: Set, is_member: bool) -> Rule {
    expression("lookup", &[text(1, &set.name()), number(2, FIRST_REGISTER), number(5, (!is_member).into())])
}

/// Replaces the key by its value. Without one, the rule ends.
pub fn look_up(map: Set) -> Rule {
    expression("lookup", &[text(1, &map.name()), number(2, FIRST_REGISTER), number(3, FIRST_REGISTER)])
}

/// Puts the key in the set, or takes it out.
pub fn set_member(set: Set, is_member: bool) -> Rule {
    const NFT_DYNSET_OP_DELETE: i32 = 2;
    let operation = if is_member { libc::NFT_DYNSET_OP_ADD } else { NFT_DYNSET_OP_DELETE };
    expression("dynset", &[text(1, &set.name()), number(3, operation as u32), number(4, FIRST_REGISTER)])
}

pub fn set_priority() -> Rule {
    expression("meta", &[number(2, libc::NFT_META_PRIORITY as u32), number(3, FIRST_REGISTER)])
}

pub fn set_mark(bit: u32, is_set: bool) -> Rule {
    let changed = mask_and_xor(&(!bit).to_ne_bytes(), &if is_set { bit } else { 0 }.to_ne_bytes());
    MARK.load() + changed + expression("meta", &[number(2, libc::NFT_META_MARK as u32), number(3, FIRST_REGISTER)])
}

pub fn set_zone(zone: u16) -> Rule {
    constant(&zone.to_ne_bytes()) + expression("ct", &[number(2, libc::NFT_CT_ZONE as u32), number(4, FIRST_REGISTER)])
}

/// How to mend the checksums after a write: the kind and place of the header's own, and whether TCP's or UDP's too.
#[derive(Clone, Copy)]
pub struct Checksum(u32, u32, bool);

impl Checksum {
    pub fn of_addresses(family: Family) -> Self {
        if family == Family::V4 { Self(1, 10, true) } else { Self(0, 0, true) }
    }

    pub fn of_ports(proto: Proto) -> Self {
        match proto {
            Proto::TCP => Self(1, 16, false),
            Proto::SCTP => Self(2, 8, false),
            // Only this way leaves a checksum of zero alone.
            _ => Self(0, 0, true),
        }
    }
}

/// `to` must be in a header.
pub fn copy(from: Field, to: Field, Checksum(kind, place, is_in_pseudo_header): Checksum) -> Rule {
    let Field::Header { base, at, len } = to else { return Rule::default() };
    let numbers = [base, at, len, FIRST_REGISTER, kind, place, is_in_pseudo_header.into()];
    from.load() + expression("payload", &Vec::from_iter((2..).zip(numbers).map(|(kind, one)| number(kind, one))))
}

/// To the address and port in the registers.
pub fn dnat(family: Family) -> Rule {
    let port = FIRST_REGISTER + addresses(family).destination.registers();
    let kind = [number(1, libc::NFT_NAT_DNAT as u32), number(2, nfproto(family).into())];
    expression("nat", &[kind.concat(), number(3, FIRST_REGISTER), number(5, port)])
}

/// To the address in the registers, and the port that the packet has.
pub fn dnat_to_address(family: Family) -> Rule {
    numbered("nat", &[libc::NFT_NAT_DNAT as u32, nfproto(family).into(), FIRST_REGISTER])
}

pub fn dnat_to_port(port: u16) -> Rule {
    let kind = [number(1, libc::NFT_NAT_DNAT as u32), number(2, libc::NFPROTO_INET as u32)];
    constant(&port.to_be_bytes()) + expression("nat", &[kind.concat(), number(5, FIRST_REGISTER)])
}

/// With a random port, as kube-proxy does.
pub fn masquerade() -> Rule {
    numbered("masq", &[NAT_FULLY_RANDOM])
}

pub fn masquerade_within(ports: RangeInclusive<u16>) -> Rule {
    let last = expression("immediate", &[number(1, FIRST_REGISTER + 1), data(2, &ports.end().to_be_bytes())]);
    let masquerade = numbered("masq", &[NAT_FULLY_RANDOM | NAT_PORTS_GIVEN, FIRST_REGISTER, FIRST_REGISTER + 1]);
    constant(&ports.start().to_be_bytes()) + last + masquerade
}

pub fn reject_with_reset() -> Rule {
    numbered("reject", &[libc::NFT_REJECT_TCP_RST as u32])
}

pub fn reject_with_icmp() -> Rule {
    let code = value(2, &[libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
    expression("reject", &[number(1, libc::NFT_REJECT_ICMPX_UNREACH as u32), code])
}

fn verdict(code: i32, chain: Option<&str>) -> Rule {
    let parts = [number(1, code.cast_unsigned()), chain.map(|name| text(2, name)).unwrap_or_default()];
    expression("immediate", &[number(1, libc::NFT_REG_VERDICT as u32), nested(2, &[nested(2, &parts)])])
}

/// One of iptables' match extensions.
pub fn extension(name: &str, revision: u8, data: &[u8]) -> Rule {
    expression("match", &[text(1, name), number(2, revision.into()), value(3, data)])
}

pub fn counter() -> Rule {
    expression("counter", &[])
}

pub fn accept() -> Rule {
    verdict(libc::NF_ACCEPT, None)
}

pub fn discard() -> Rule {
    verdict(libc::NF_DROP, None)
}

pub fn jump(chain: &str) -> Rule {
    verdict(libc::NFT_JUMP, Some(chain))
}

pub fn goto(chain: &str) -> Rule {
    verdict(libc::NFT_GOTO, Some(chain))
}
