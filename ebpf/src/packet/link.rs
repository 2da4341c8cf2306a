//! The link header.

use shunt_common::wire::ETHERNET_LEN;

use super::{
    frame::{Done, Frame, FrameMut},
    skb::Skb,
};

/// The packet's destination and source MAC.
#[inline(always)]
pub fn macs(frame: impl Frame, link_len: u32) -> [u16; 6] {
    frame.read(0).filter(|_| link_len != 0).unwrap_or_default()
}

/// The same, swapped.
#[inline(always)]
pub fn reply_macs(frame: impl Frame, link_len: u32) -> [u16; 6] {
    let [d0, d1, d2, s0, s1, s2] = macs(frame, link_len);
    [s0, s1, s2, d0, d1, d2]
}

/// Redirects start from an Ethernet header, which the kernel removes again for a device that has none.
#[inline(always)]
pub fn ensure_header(skb: Skb, link_len: u32) -> Done {
    if link_len != 0 {
        return Ok(());
    }
    skb.push_head(ETHERNET_LEN).and_then(|()| skb.write(12, &skb.ether_type()))
}
