//! SCTP's checksum: a CRC that covers the ports but not the addresses.

use shunt_common::checksum::CrcPatch;

use super::{
    frame::{Done, Frame, FrameMut, Refused},
    headers::{Flags, Packet},
};
use crate::kernel::{self, AGAIN, STOP};

const COMMON_HEADER_LEN: u32 = 12;
/// A chunk that is too big to send whole follows at most a few small ones, such as AUTH and SACK.
const MAX_CHUNKS: u32 = 4;

#[repr(C)]
pub struct Checksum {
    /// The length of the SCTP packet, of which this may be the first fragment.
    length: u32,
    crc: CrcPatch,
}

impl Checksum {
    /// Finds the packet's length, on which a change to its CRC depends. Returns whether it could.
    ///
    /// A sender lets IP fragment only a packet whose last chunk does not fit, so the first fragment has that chunk's
    /// header.
    #[inline(never)]
    pub fn measure(&mut self, frame: impl Frame, packet: &Packet) -> bool {
        let present = packet.ip.end.wrapping_sub(packet.ip.l4);
        if !packet.has(Flags::FIRST_FRAGMENT) {
            self.length = present;
            return true;
        }
        self.length = COMMON_HEADER_LEN;
        for _ in 0..MAX_CHUNKS {
            let Some([_, _, high, low]) = frame.read::<[u8; 4]>(packet.ip.l4 + self.length) else { break };
            self.length += (u32::from(u16::from_be_bytes([high, low])) + 3) & !3;
            if self.length >= present {
                break;
            }
        }
        self.length > present
    }

    /// Patches the CRC for new ports, after [`Self::measure`].
    #[inline(always)]
    pub fn patch(&mut self, frame: impl FrameMut, packet: &Packet, ports: u32) -> Done {
        extern "C" fn step(_: u32, crc: &mut &mut CrcPatch) -> u64 {
            if crc.step() { STOP } else { AGAIN }
        }

        let crc: u32 = frame.read(packet.ip.l4 + 8).ok_or(Refused)?;
        // Zero: the device has yet to compute it.
        if crc != 0 {
            self.crc = CrcPatch::new(packet.tuple.ports(), ports, self.length);
            kernel::repeat(CrcPatch::STEPS, &mut self.crc, step);
            frame.write_summed(packet.ip.l4 + 8, &(crc ^ self.crc.value))?;
        }
        Ok(())
    }
}
