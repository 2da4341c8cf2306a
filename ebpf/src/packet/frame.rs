//! A packet's bytes, whatever kind of hook holds them. Parsing and rewriting need nothing else.

use core::ops::Deref;

use bytemuck::Pod;

/// The kernel would not do it.
pub struct Refused;

pub type Done = Result<(), Refused>;

pub trait Frame: Copy {
    fn len(self) -> u32;

    fn ether_type(self) -> u16;

    /// The payload of each segment if the packet is an aggregate, or zero.
    fn gso_size(self) -> u32;

    /// Words in the part of the packet that is in one piece. They are valid until the packet is changed.
    fn peek<const COUNT: usize>(self, offset: u32) -> Option<impl Deref<Target = [u32; COUNT]>>;

    fn read<T: Pod>(self, offset: u32) -> Option<T>;

    /// Fills the first `LEN` bytes of `into`.
    fn read_into<const LEN: usize, T: Pod>(self, offset: u32, into: &mut T) -> Done;
}

pub trait FrameMut: Frame {
    /// For a change that a checksum field in the packet makes up for.
    fn write<T: Pod>(self, offset: u32, value: &T) -> Done;

    /// For any other change: also corrects the sum that a NIC made of the whole packet.
    fn write_summed<T: Pod>(self, offset: u32, value: &T) -> Done;

    /// Makes room for DSR's outer headers after the link header.
    fn make_room_for_dsr(self, v6: bool) -> Done;
    fn patch_ip_checksum(self, l3: u32, change: u32) -> Done;

    /// Without the pseudo-header flag this rightly does nothing to a checksum that the NIC has yet to finish.
    fn patch_l4_checksum(self, offset: u32, change: u32, flags: u32) -> Done;
}
