//! The tables of tallies and shortcuts. They are not pinned: new programs start with empty ones.

use core::ptr::read_volatile;

use aya_ebpf::{
    btf_maps::{Array, PerCpuArray},
    macros::btf_map,
};
use shunt_common::{
    flow::Tuple,
    shortcut::{SLOTS, Shortcut, Tally, slot_of},
};

use crate::{kernel, maps::BpfMap};

#[btf_map(name = "tallies")]
static TALLIES: Array<Tally, { SLOTS as usize }> = Array::new();

#[btf_map(name = "shortcuts")]
static SHORTCUTS: Array<Shortcut, { SLOTS as usize }> = Array::new();

#[btf_map(name = "shortcut_copy")]
static COPY: PerCpuArray<Shortcut, 1> = PerCpuArray::new();

/// It may be another flow's.
#[inline(always)]
pub fn tally(digest: u32) -> Option<&'static mut Tally> {
    TALLIES.find(&slot_of(digest))
}

#[inline(always)]
pub fn own_tally(digest: u32) -> Option<&'static mut Tally> {
    tally(digest).filter(|tally| tally.is_of(digest))
}

/// A copy of the slot, which lasts until the next call; or `None` if another CPU is writing it.
#[inline(always)]
pub fn copy(digest: u32) -> Option<&'static Shortcut> {
    let (into, slot) = (COPY.find(&0)?, SHORTCUTS.find(&slot_of(digest))?);
    let (from, to): (&[u64; 16], &mut [u64; 16]) = (bytemuck::cast_ref(slot), bytemuck::cast_mut(into));
    let checksum = Shortcut::checksum_of(from.iter().zip(to).map(|(word, copy)| {
        // SAFETY: a reference is valid to read. Volatile makes the copy and the sum see the same value.
        *copy = unsafe { read_volatile(word) };
        *copy
    }));
    kernel::barrier();
    (checksum == into.seal).then_some(into)
}

/// Returns whether it has: of two flows that want one slot, the first keeps it while it is busy.
#[inline(always)]
pub fn store(new: &mut Shortcut) -> bool {
    let Some(slot) = SHORTCUTS.find(&slot_of(new.key.digest())) else { return false };
    let is_free = slot.key.is(&new.key) || !slot.is_current(new.generation, new.made_at);
    if is_free {
        new.seal = new.checksum();
        *slot = *new;
    }
    is_free
}

#[inline(always)]
pub fn remove(key: &Tuple) {
    if let Some(slot) = SHORTCUTS.find(&slot_of(key.digest())).filter(|slot| slot.key.is(key)) {
        slot.mtu = 0;
    }
}
