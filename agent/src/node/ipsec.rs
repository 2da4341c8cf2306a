//! The node's IPsec policies (`ip xfrm policy`). The layouts are those of `linux/xfrm.h`.

use std::{io, net::IpAddr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use netlink_sys::protocols::NETLINK_XFRM;

use crate::netlink::{self, Netlink, Raw};

/// Policies that come, go or expire.
pub const GROUPS: [u32; 2] = [2, 4];

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMA_TMPL: u16 = 5;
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
    /// Where such a policy may apply to a packet that the node sends.
    pub destinations: Vec<IpNet>,
}

/// `struct xfrm_userpolicy_info`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    dst: [u8; 16],
    _source_and_ports: [u8; 24],
    family: u16,
    dst_len: u8,
    _selector: [u8; 13],
    _lifetimes: [u32; 24],
    _priority_and_index: [u32; 2],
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
    let all: Vec<_> = messages.iter().filter_map(|message| protection(&message.payload)).collect();
    let outgoing = all.iter().filter(|(direction, _)| *direction == XFRM_POLICY_OUT);
    Ok(Policies { exist: !all.is_empty(), destinations: outgoing.map(|(_, range)| *range).collect() })
}

/// The direction and destination of a policy that encrypts or blocks.
fn protection(payload: &[u8]) -> Option<(u8, IpNet)> {
    let (info, attributes) = payload.split_at_checked(size_of::<Info>())?;
    let Info { dst: dst @ [a, b, c, d, ..], family, dst_len, direction, action, .. } =
        bytemuck::pod_read_unaligned(info);
    let protects = action == XFRM_POLICY_BLOCK || netlink::attribute(attributes, XFRMA_TMPL).is_some();
    let is_for_interface = netlink::u32_attribute(attributes, XFRMA_IF_ID).unwrap_or(0) != 0;
    let ip = if i32::from(family) == libc::AF_INET { IpAddr::from([a, b, c, d]) } else { dst.into() };
    (protects && direction <= XFRM_POLICY_FWD && !is_for_interface)
        .then_some((direction, IpNet::new(ip, dst_len).ok()?.trunc()))
}
