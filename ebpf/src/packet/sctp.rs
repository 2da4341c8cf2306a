//! SCTP's checksum: a CRC that covers the ports but not the addresses.

use shunt_common::checksum::CrcPatch;

use super::{
    skb::{Done, Refused, Skb},
    state::{Marks, State},
};
use crate::kernel::{self, AGAIN, STOP};

const COMMON_HEADER_LEN: u32 = 12;
/// A chunk that is too big to send whole follows at most a few small ones, such as AUTH and SACK.
const MAX_CHUNKS: u32 = 4;

/// Finds the packet's length, on which a change to its CRC depends. Returns whether it could.
///
/// A sender lets IP fragment only a packet whose last chunk does not fit, so the first fragment has that chunk's header.
#[inline(never)]
pub fn measure(skb: Skb, s: &mut State) -> bool {
    let present = s.ip.end.wrapping_sub(s.ip.l4);
    if !s.has(Marks::FIRST_FRAGMENT) {
        s.sctp_len = present;
        return true;
    }
    s.sctp_len = COMMON_HEADER_LEN;
    for _ in 0..MAX_CHUNKS {
        let Some([_, _, high, low]) = skb.read::<[u8; 4]>(s.ip.l4 + s.sctp_len) else { break };
        s.sctp_len += (u32::from(u16::from_be_bytes([high, low])) + 3) & !3;
        if s.sctp_len >= present {
            break;
        }
    }
    s.sctp_len > present
}

/// Patches the CRC for the change of ports in `s.rule`, after [`measure`].
#[inline(always)]
pub fn patch_crc(skb: Skb, s: &mut State) -> Done {
    extern "C" fn step(_: u32, crc: &mut &mut CrcPatch) -> u64 {
        if crc.step() { STOP } else { AGAIN }
    }

    let crc: u32 = skb.read(s.ip.l4 + 8).ok_or(Refused)?;
    // Zero: the device has yet to compute it.
    if crc != 0 {
        s.crc = CrcPatch::new(s.key.ports(), s.rule.to.ports(), s.sctp_len);
        kernel::repeat(CrcPatch::STEPS, &mut s.crc, step);
        skb.write_summed(s.ip.l4 + 8, &(crc ^ s.crc.value))?;
    }
    Ok(())
}
