//! Gives later fragments the ports that only the first one carries.

use shunt_common::{
    flow::{FragmentKey, FragmentPorts},
    wire::Proto,
};

use super::{Stage, Verdict, state::State};
use crate::maps::{FRAGMENTS, Table};

#[inline(always)]
fn key(s: &State) -> FragmentKey {
    // IPv6 identifies a datagram without its protocol.
    let proto = if s.is_v6() { 0 } else { s.ip.proto.0.into() };
    FragmentKey { src: s.ip.src, dst: s.ip.dst, id: s.ip.fragment_id, proto }
}

/// Done for every datagram, ours or not, so that a reused id never finds an older datagram's ports.
#[inline(never)]
pub fn remember_ports(s: &State) {
    FRAGMENTS.put(&key(s), &FragmentPorts { ports: s.key.ports(), proto: s.key.proto.0.into() });
}

#[inline(never)]
pub fn recall_ports(s: &mut State) -> Stage {
    let first = FRAGMENTS.find(&key(s)).ok_or(Verdict::NEXT)?;
    s.set_ports(first.ports);
    s.key.proto = Proto(first.proto as u8);
    s.l4_len = 0;
    Ok(())
}
