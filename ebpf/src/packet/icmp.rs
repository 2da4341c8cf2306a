//! ICMP errors about translated flows. An error travels like a reply to the packet that it quotes.

use aya_ebpf::bindings::BPF_F_PSEUDO_HDR;
use shunt_common::{
    checksum::Sum,
    report::Reason,
    wire::{ICMP_LEN, Proto},
};

use super::{
    Stage, Verdict, nat, parse,
    skb::{Done, Skb},
    state::{Marks, State},
};

pub const UNREACHABLE: u8 = 3;
const REDIRECT: u8 = 5;
pub const TIME_EXCEEDED: u8 = 11;
const PARAMETER_PROBLEM: u8 = 12;
pub const V6_UNREACHABLE: u8 = 1;
pub const V6_TOO_BIG: u8 = 2;
pub const V6_TIME_EXCEEDED: u8 = 3;
const V6_PARAMETER_PROBLEM: u8 = 4;

#[inline(never)]
pub fn parse_error(skb: Skb, s: &mut State) -> Stage {
    match (s.is_v6(), s.ip.proto, skb.read::<u8>(s.ip.l4).ok_or(Verdict::NEXT)?) {
        (false, Proto::ICMP, UNREACHABLE | TIME_EXCEEDED | PARAMETER_PROBLEM) => {}
        (false, Proto::ICMP, REDIRECT) => s.mark(Marks::ICMP_REDIRECT),
        (true, Proto::ICMP6, V6_UNREACHABLE..=V6_PARAMETER_PROBLEM) => {}
        _ => return Err(Verdict::NEXT),
    }
    s.quoted.l3 = s.ip.l4 + ICMP_LEN;
    s.set_ports(0);
    if parse::ip(skb, s.is_v6(), &mut s.quoted, &mut s.words).is_err() {
        return Err(s.ignore(skb, Reason::MALFORMED));
    }
    let has_ports = matches!(s.quoted.proto, Proto::TCP | Proto::UDP | Proto::SCTP)
        && s.quoted.fragment.0 != Marks::LATER_FRAGMENT.0
        && s.quoted.l4 + 4 <= s.ip.end;
    // An error goes to the sender of what it quotes.
    if !has_ports || s.quoted.src != s.ip.dst {
        return Err(Verdict::NEXT);
    }
    let ports: u32 = skb.read(s.quoted.l4).ok_or(Verdict::NEXT)?;
    s.set_ports(ports.rotate_left(16));
    (s.key.src, s.key.dst, s.key.proto) = (s.quoted.dst, s.quoted.src, s.quoted.proto);
    s.l4_len = ICMP_LEN;
    s.mark(Marks::ICMP_ERROR);
    Ok(())
}

/// Translates the quoted packet back to what its sender sent, and the error's own addresses to match.
#[inline(never)]
pub fn translate(skb: Skb, s: &mut State) -> Done {
    let addresses = Sum::ZERO.change_addr(&s.key.src, &s.rule.to.src).change_addr(&s.key.dst, &s.rule.to.dst).fold32();
    let ports = Sum::ZERO.change(s.key.ports(), s.rule.to.ports()).fold32();
    skb.write(s.quoted.l4, &s.rule.to.ports().rotate_left(16))?;
    // In IPv4 the quoted header's own checksum makes up for its addresses.
    let mut payload = Sum::ZERO.plus(ports);
    if s.is_v6() {
        skb.write(s.quoted.l3 + 8, &s.rule.to.dst)?;
        skb.write(s.quoted.l3 + 24, &s.rule.to.src)?;
        payload = payload.plus(addresses);
    } else {
        skb.write(s.quoted.l3 + 12, &[s.rule.to.dst.last_word(), s.rule.to.src.last_word()])?;
        skb.patch_ip_checksum(s.quoted.l3, addresses)?;
    }
    payload = payload.plus(patch_quoted_checksum(skb, s, Sum::ZERO.plus(addresses).plus(ports).fold32()));
    skb.patch_l4_checksum(s.ip.l4 + 2, payload.fold32(), 0)?;

    // A router's address stays, unless the flow's source is hidden from the receiver too.
    s.spare.src = if s.key.src == s.rule.to.src { s.ip.src } else { s.rule.to.src };
    let outer = nat::write_addresses(skb, s, &s.spare.src, &s.rule.to.dst, None)?;
    if s.is_v6() { skb.patch_l4_checksum(s.ip.l4 + 2, outer, BPF_F_PSEUDO_HDR) } else { Ok(()) }
}

/// Mends the quoted transport checksum, if the quote is long enough to have it. Returns the change to that field.
#[inline(never)]
fn patch_quoted_checksum(skb: Skb, s: &State, change: u32) -> u32 {
    let offset = s.quoted.l4 + nat::checksum_offset(s.key.proto);
    match skb.read::<u16>(offset) {
        Some(old) if old != 0 && s.key.proto != Proto::SCTP && offset + 2 <= s.ip.end => {
            let new = Sum::ZERO.plus(change).patch(old);
            let new = if new == 0 && s.key.proto == Proto::UDP { !0 } else { new };
            skb.write(offset, &new).map_or(0, |()| Sum::ZERO.change(old.into(), new.into()).fold32())
        }
        _ => 0,
    }
}
