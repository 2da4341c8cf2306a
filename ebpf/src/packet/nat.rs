//! Rewrites addresses and ports, and keeps every checksum right.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use shunt_common::{
    checksum::{CrcPatch, Sum},
    flow::Tuple,
    wire::Proto,
};

use super::{
    icmp,
    skb::{Done, Refused, Skb},
    state::{Marks, State},
};
use crate::kernel::{self, AGAIN, STOP};

#[inline(always)]
pub fn checksum_offset(proto: Proto) -> u32 {
    if proto == Proto::TCP { 16 } else { 6 }
}

/// Turns the packet's tuple into `s.rule.to`.
#[inline(never)]
pub fn translate(skb: Skb, s: &mut State) -> Done {
    if s.has(Marks::ICMP_ERROR) {
        return icmp::translate(skb, s);
    }
    let addresses = Sum::ZERO.change_addr(&s.key.src, &s.rule.to.src).change_addr(&s.key.dst, &s.rule.to.dst).fold32();
    write_addresses(skb, s.ip.l3, &s.rule.to, addresses)?;
    if s.has(Marks::LATER_FRAGMENT) {
        return Ok(());
    }
    if s.key.proto == Proto::SCTP {
        return translate_sctp_ports(skb, s);
    }
    let field = s.ip.l4 + checksum_offset(s.key.proto);
    // A zero UDP checksum means none, and stays so.
    let flags = if s.key.proto == Proto::UDP { BPF_F_MARK_MANGLED_0 } else { 0 };
    skb.patch_l4_checksum(field, addresses, flags | BPF_F_PSEUDO_HDR)?;
    if s.key.ports() != s.rule.to.ports() {
        // With no checksum, no field makes up for the change.
        if s.has(Marks::NO_CHECKSUM) {
            return skb.write_summed(s.ip.l4, &s.rule.to.ports());
        }
        skb.write(s.ip.l4, &s.rule.to.ports())?;
        skb.patch_l4_checksum(field, Sum::ZERO.change(s.key.ports(), s.rule.to.ports()).fold32(), flags)?;
    }
    Ok(())
}

#[inline(always)]
pub fn write_addresses(skb: Skb, l3: u32, to: &Tuple, change: u32) -> Done {
    if to.dst.is_v4() {
        skb.write(l3 + 12, &[to.src.last_word(), to.dst.last_word()])?;
        skb.patch_ip_checksum(l3, change)
    } else {
        // IPv6 has no header checksum to make up for the change.
        skb.write_summed(l3 + 8, &[to.src, to.dst])
    }
}

/// SCTP's CRC covers the ports but not the addresses.
#[inline(never)]
fn translate_sctp_ports(skb: Skb, s: &mut State) -> Done {
    extern "C" fn step(_: u32, crc: &mut &mut CrcPatch) -> u64 {
        if crc.step() { STOP } else { AGAIN }
    }

    let crc: u32 = skb.read(s.ip.l4 + 8).ok_or(Refused)?;
    // Zero: the device has yet to compute it.
    if crc != 0 {
        s.crc = CrcPatch::new(s.key.ports(), s.rule.to.ports(), s.ip.end.wrapping_sub(s.ip.l4));
        kernel::repeat(CrcPatch::STEPS, &mut s.crc, step);
        skb.write_summed(s.ip.l4 + 8, &(crc ^ s.crc.value))?;
    }
    skb.write_summed(s.ip.l4, &s.rule.to.ports())
}

/// Does the router's part for a packet that skips the stack.
#[inline(always)]
pub fn lower_ttl(skb: Skb, s: &State) -> Done {
    let ttl = s.ip.ttl.wrapping_sub(1);
    if s.is_v6() {
        // The NIC's sum is corrected in 16-bit words, so the next-header byte is written too.
        let [next_header, _]: [u8; 2] = skb.read(s.ip.l3 + 6).ok_or(Refused)?;
        skb.write_summed(s.ip.l3 + 6, &[next_header, ttl])
    } else {
        skb.write(s.ip.l3 + 8, &ttl)?;
        skb.patch_ip_checksum(s.ip.l3, Sum::ZERO.change(s.ip.ttl.into(), ttl.into()).fold32())
    }
}
