//! Packets that no ordinary socket would send, and counters that show where packets went.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep, TcpHeader};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::{Family, Host, Undo};

fn ip(from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} are of different families"),
    }
}

/// A whole IP packet with a UDP datagram.
pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    ip(from.ip(), to.ip()).udp(from.port(), to.port()).write(&mut packet, payload).unwrap();
    packet
}

/// A whole IP packet with a TCP segment, whose flags and numbers `edit` sets.
pub fn tcp(from: SocketAddr, to: SocketAddr, payload: &[u8], edit: impl FnOnce(&mut TcpHeader)) -> Vec<u8> {
    let (mut header, mut packet) = (TcpHeader::new(from.port(), to.port(), 1, 1024), Vec::new());
    edit(&mut header);
    ip(from.ip(), to.ip()).tcp_header(header).write(&mut packet, payload).unwrap();
    packet
}

/// Sends whole IP packets from a host.
pub struct Injector {
    socket: Socket,
    towards: SocketAddr,
}

impl Injector {
    pub fn send(&self, packet: &[u8]) {
        self.socket.send_to(packet, &self.towards.into()).expect("sending a raw packet");
    }
}

/// Counts the packets that match an nftables expression, until it is dropped.
pub struct Counter {
    host: Host,
    label: String,
    _rule: Undo,
}

impl Counter {
    pub fn packets(&self) -> u64 {
        let ruleset: Value = self.host.try_run("nft -j list ruleset").json();
        let mut rules = ruleset["nftables"].as_array().into_iter().flatten().map(|item| &item["rule"]);
        let rule = rules.find(|rule| rule["comment"] == *self.label).expect("the counting rule");
        let mut steps = rule["expr"].as_array().into_iter().flatten();
        steps.find_map(|step| step["counter"]["packets"].as_u64()).expect("a counter")
    }
}

/// The nftables expression for packets addressed to `ip`.
pub fn addressed_to(ip: IpAddr) -> String {
    format!("{} daddr {ip}", Family::of(ip).pick("ip", "ip6"))
}

impl Host {
    /// Sends packets along this host's route to `towards`.
    pub fn injector(&self, towards: IpAddr) -> Injector {
        let towards = SocketAddr::new(towards, 0);
        Injector { socket: self.socket(Domain::for_address(towards), Type::RAW, libc::IPPROTO_RAW), towards }
    }

    /// Counts at a netfilter hook, such as `input`, before any NAT there.
    pub fn count(&self, hook: &str, expression: &str) -> Counter {
        let label = format!("count-{}", fastrand::u32(..));
        let rule = format!("{expression} counter comment \"{label}\"");
        Counter {
            host: self.clone(),
            label,
            _rule: self.firewall(&format!("filter hook {hook} priority raw"), &[&rule]),
        }
    }

    /// Counts, on the router, the TCP and UDP packets that `node` sends to `client`.
    pub fn count_replies(&self, node: &Host, client: IpAddr) -> Counter {
        let link = node.try_run("ip -j link show eth0").json();
        let mac = link[0]["address"].as_str().expect("a MAC address");
        self.count("prerouting", &format!("ether saddr {mac} {} meta l4proto {{ tcp, udp }}", addressed_to(client)))
    }
}

/// Sets a socket option that the standard library has no method for.
#[track_caller]
pub fn set_option(socket: &impl std::os::fd::AsRawFd, level: i32, name: i32, value: &[u8]) {
    // SAFETY: the kernel reads `value.len()` bytes, which the slice holds.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) };
    assert_eq!(status, 0, "setsockopt({level}, {name}): {}", std::io::Error::last_os_error());
}

/// Reads a socket option, or the start of one.
#[track_caller]
pub fn get_option<const N: usize>(socket: &impl std::os::fd::AsRawFd, level: i32, name: i32) -> [u8; N] {
    let (mut value, mut length) = ([0; N], N as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which the array holds.
    let status = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length) };
    assert_eq!(status, 0, "getsockopt({level}, {name}): {}", std::io::Error::last_os_error());
    value
}

/// Cuts a packet that has no options or extension headers into pieces of `len` bytes after their IP headers.
pub fn fragments(packet: &[u8], id: u16, len: usize) -> Vec<Vec<u8>> {
    let (headers, body) = etherparse::IpHeaders::from_slice(packet).unwrap();
    let piece = |(index, piece): (usize, &[u8])| {
        let (offset, more) = (((index * len / 8) as u16).try_into().unwrap(), (index + 1) * len < body.payload.len());
        let header = match headers.clone() {
            etherparse::IpHeaders::Ipv4(mut ip, _) => {
                (ip.identification, ip.fragment_offset, ip.more_fragments, ip.dont_fragment) =
                    (id, offset, more, false);
                ip.set_payload_len(piece.len()).unwrap();
                ip.header_checksum = ip.calc_header_checksum();
                ip.to_bytes().to_vec()
            }
            etherparse::IpHeaders::Ipv6(mut ip, _) => {
                let fragment = etherparse::Ipv6FragmentHeader::new(ip.next_header, offset, more, id.into()).to_bytes();
                ip.next_header = etherparse::IpNumber::IPV6_FRAGMENTATION_HEADER;
                ip.set_payload_length(fragment.len() + piece.len()).unwrap();
                [&ip.to_bytes()[..], &fragment].concat()
            }
        };
        [&header, piece].concat()
    };
    body.payload.chunks(len).enumerate().map(piece).collect()
}
