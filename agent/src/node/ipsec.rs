//! The node's IPsec policies (`ip xfrm policy`). The layouts are those of `linux/xfrm.h`.

use std::{io, net::IpAddr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_XFRM;
use shunt_common::{Port, wire::Proto};

use crate::netlink::{self, Netlink, Raw};

/// Policies that come, go or expire.
pub const GROUPS: [u32; 2] = [2, 4];

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_OUT: u8 = 1;
/// Higher directions are single sockets' policies.
const XFRM_POLICY_FWD: u8 = 2;
const XFRM_POLICY_BLOCK: u8 = 1;

/// Without those of xfrm interfaces, which are tunnel devices like any other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policies {
    /// Some policy, in any direction, asks for encryption or blocks.
    pub exist: bool,
    /// In the order in which the kernel tries them.
    pub outgoing: Vec<Policy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub src: IpNet,
    pub dst: IpNet,
    /// Each with its mask.
    pub src_port: (Port, Port),
    pub dst_port: (Port, Port),
    pub mark: (u32, u32),
    pub proto: Proto,
    /// It encrypts or blocks, as against letting packets pass in clear.
    pub protects: bool,
}

/// `struct xfrm_userpolicy_info`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    dst: [u8; 16],
    src: [u8; 16],
    dst_port: [Port; 2],
    src_port: [Port; 2],
    family: u16,
    dst_len: u8,
    src_len: u8,
    proto: Proto,
    _pad: [u8; 3],
    ifindex: u32,
    _user: u32,
    _lifetimes: [u32; 24],
    priority: u32,
    index: u32,
    direction: u8,
    action: u8,
    _rest: [u8; 6],
}

pub fn read() -> io::Result<Policies> {
    let request = Raw { kind: XFRM_MSG_GETPOLICY, payload: Vec::new() };
    let messages = match Netlink::open(NETLINK_XFRM).and_then(|netlink| netlink.list(request)) {
        Err(error) if netlink::is_unsupported(&error) => Vec::new(),
        messages => messages?,
    };
    let mut all: Vec<_> = messages.iter().filter_map(|message| parse(&message.payload)).collect();
    all.sort_by_key(|(info, _)| (info.priority, info.index));
    // A bypass for one device must not hide the policies for the others.
    let applies =
        |(info, policy): &&(Info, Policy)| info.direction == XFRM_POLICY_OUT && (policy.protects || info.ifindex == 0);
    Ok(Policies {
        exist: all.iter().any(|(_, policy)| policy.protects),
        outgoing: all.iter().filter(applies).map(|(_, policy)| *policy).collect(),
    })
}

fn parse(payload: &[u8]) -> Option<(Info, Policy)> {
    let (info, attributes) = payload.split_at_checked(size_of::<Info>())?;
    let info: Info = bytemuck::pod_read_unaligned(info);
    if info.direction > XFRM_POLICY_FWD || netlink::u32_attribute(attributes, XFRMA_IF_ID).unwrap_or(0) != 0 {
        return None;
    }
    let range = |bytes @ [a, b, c, d, ..]: [u8; 16], length| {
        let ip = if i32::from(info.family) == libc::AF_INET { IpAddr::from([a, b, c, d]) } else { bytes.into() };
        IpNet::new(ip, length).ok().map(|range| range.trunc())
    };
    let mark = netlink::attribute(attributes, XFRMA_MARK).and_then(|mark| bytemuck::try_pod_read_unaligned(mark).ok());
    let policy = Policy {
        src: range(info.src, info.src_len)?,
        dst: range(info.dst, info.dst_len)?,
        src_port: info.src_port.into(),
        dst_port: info.dst_port.into(),
        mark: mark.map_or((0, 0), <[u32; 2]>::into),
        proto: info.proto,
        protects: info.action == XFRM_POLICY_BLOCK || netlink::attribute(attributes, XFRMA_TMPL).is_some(),
    };
    Some((info, policy))
}
