//! The framing of nftables' netlink messages, whose numbers are big-endian.

use netlink_packet_core::NLA_F_NESTED;

use crate::netlink::{Raw, encode_attributes};

/// The family, a version and a resource id come before the attributes.
pub const HEADER_LEN: usize = 4;

pub fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    encode_attributes([(kind, bytes)])
}

pub fn number(kind: u16, number: u32) -> Vec<u8> {
    value(kind, &number.to_be_bytes())
}

pub fn text(kind: u16, text: &str) -> Vec<u8> {
    value(kind, &[text.as_bytes(), &[0]].concat())
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    value(kind | NLA_F_NESTED, &attributes.concat())
}

pub fn message(kind: i32, family: i32, attributes: &[Vec<u8>]) -> Raw {
    let payload = [vec![family as u8, 0, 0, 0], attributes.concat()].concat();
    Raw { kind: (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, payload }
}

/// Opens a transaction. With a `generation`, the kernel refuses it if anything has changed since.
pub fn begin(generation: Option<&[u8]>) -> (Raw, u16) {
    bracket(libc::NFNL_MSG_BATCH_BEGIN, &generation.map(|generation| value(1, generation)).unwrap_or_default())
}

pub fn end() -> (Raw, u16) {
    bracket(libc::NFNL_MSG_BATCH_END, &[])
}

fn bracket(kind: i32, attributes: &[u8]) -> (Raw, u16) {
    (Raw { kind: kind as u16, payload: [&[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], attributes].concat() }, 0)
}
