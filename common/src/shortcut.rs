//! The cache of shortcuts: what became of a flow's last packet, so that the next ones can be treated alike.
//!
//! A [`Tally`] finds the busy flows. For one of those, the programs ask the agent for a [`Permit`], and then store a
//! [`Shortcut`] each time that one of its packets has crossed the stack. Nothing has to be undone: whatever is lost or
//! out of date only makes a packet cross the stack again.

use bytemuck::{Pod, Zeroable};

use crate::{
    flow::Tuple,
    macros::flags,
    time::{self, Ticks, seconds},
};

/// Of the tallies, and of the shortcuts. A flow's direction has the same place in both.
pub const SLOTS: u32 = 1 << 14;
pub const MOST_PERMITS: u32 = 4096;

/// Just under 100 ms. This is how late a flow meets a new rule, or any change while the agent is down.
pub const LIFETIME: Ticks = seconds(1) / 10;

#[inline(always)]
pub const fn slot_of(digest: u32) -> u32 {
    digest >> (u32::BITS - SLOTS.ilog2())
}

flags! {
    ShortcutFlags: u8 {
        /// It is what the stack did. Any other is for a flow in shunt's conntrack.
        const LEARNT = 1;
        /// The TTL is lowered.
        const ROUTED = 1 << 1;
        /// The packet goes straight into the pod behind the exit.
        const PEER = 1 << 2;
        /// XDP can send to the exit too.
        const XDP = 1 << 3;
        /// The packet came with another MAC than its device's, as at a bridge's port.
        const FOR_OTHER_MAC = 1 << 4;
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Shortcut {
    /// The packet as it arrives, and as it leaves.
    pub key: Tuple,
    pub to: Tuple,
    /// The destination and source MAC at the exit.
    pub macs: [u16; 6],
    pub exit_ifindex: u32,
    /// It holds only for packets that arrive by this device, and with this mark.
    pub ifindex: u32,
    pub arrival_mark: u32,
    /// What the stack gave the packet. A qdisc goes by these, and so does a tunnel's outer packet.
    pub mark: u32,
    pub priority: u32,
    /// The [`crate::node::control::GENERATION`] before the packet was routed.
    pub generation: u32,
    pub made_at: Ticks,
    /// The longest IP packet that is known to fit, before any encapsulation.
    pub mtu: u16,
    /// Rules and routes may test it.
    pub dscp: u8,
    pub flags: ShortcutFlags,
    /// CPUs write a slot with no lock, so a reader tests its copy against this.
    pub seal: u32,
}

impl Shortcut {
    #[inline(always)]
    pub fn checksum(&self) -> u32 {
        Self::checksum_of(*bytemuck::cast_ref::<_, [u64; 16]>(self))
    }

    /// Fletcher's sum of all but the seal.
    #[inline(always)]
    pub fn checksum_of(words: impl IntoIterator<Item = u64>) -> u32 {
        let (sum, weighted) = words.into_iter().enumerate().fold((0_u64, 0_u64), |(sum, weighted), (nth, word)| {
            let sum = sum.wrapping_add(if nth == 15 { word & u64::from(u32::MAX) } else { word });
            (sum, weighted.wrapping_add(sum))
        });
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = sum.wrapping_mul(ODD) ^ weighted;
        ((mixed ^ mixed >> 32).wrapping_mul(ODD) >> 32) as u32
    }

    #[inline(always)]
    pub const fn is_current(&self, generation: u32, now: Ticks) -> bool {
        self.generation == generation && time::since(self.made_at, now) < LIFETIME
    }

    #[inline(always)]
    pub const fn has(&self, flags: ShortcutFlags) -> bool {
        self.flags.contains(flags)
    }
}

/// Counts the packets of one direction of a flow. All traffic pays for that, so it is small, and has no clock to read.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Tally {
    /// The bits of the flow's digest that do not give the slot. The lowest, which every digest has, is set only once the
    /// flow is known to have no [`crate::progress::Progress`]. That spares its other segments the lookup.
    tag: u16,
    /// Since `round_began_at`; or [`Self::LEARNT`].
    pub packets: u16,
    pub round_began_at: Ticks,
}

impl Tally {
    /// The flow has had a shortcut since the round began.
    pub const LEARNT: u16 = u16::MAX;
    pub const ROUND: u16 = 16;

    #[inline(always)]
    pub const fn is_of(&self, digest: u32) -> bool {
        self.tag | 1 == digest as u16
    }

    #[inline(always)]
    pub const fn claim(&mut self, digest: u32) {
        self.tag = digest as u16 & !1;
    }

    #[inline(always)]
    pub const fn knows_unfollowed(&self, digest: u32) -> bool {
        self.tag == digest as u16
    }

    #[inline(always)]
    pub const fn note_unfollowed(&mut self, digest: u32) {
        self.tag = digest as u16;
    }

    /// Whether the round began so lately that a shortcut is worth what it costs.
    #[inline(always)]
    pub const fn is_busy(&self, now: Ticks) -> bool {
        self.round_began_at != 0 && time::since(self.round_began_at, now) < seconds(1)
    }
}

/// The agent's word that the kernel's conntrack can do without most of a flow's packets. Its key is the client's tuple.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Permit {
    /// Zero unless it is granted. Only this is the agent's to change.
    pub until: Ticks,
    pub first_asked_at: Ticks,
    pub asked_at: Ticks,
    /// A TCP client's sequence number at that time, and its backend's.
    pub seq: [u32; 2],
}

impl Permit {
    pub const TERM: Ticks = seconds(12);
    const LONGEST_PAUSE: Ticks = seconds(8);
    /// Conntrack takes a RST for invalid once it is 2 GiB ahead of the last number that it followed.
    const LONGEST_STRIDE: u32 = 1 << 29;

    #[inline(always)]
    pub const fn is_granted(&self, now: Ticks) -> bool {
        time::is_pending(self.until, now, 2 * Self::TERM)
    }

    /// The pauses double at first: conntrack follows a flow for a moment longer, and may record what the agent must undo.
    #[inline(always)]
    pub fn is_due(&self, now: Ticks, seq: [u32; 2]) -> bool {
        let pause = time::since(self.first_asked_at, self.asked_at).clamp(LIFETIME, Self::LONGEST_PAUSE);
        let has_strode = |side: usize| {
            seq[side].wrapping_sub(self.seq[side]).wrapping_add(Self::LONGEST_STRIDE) > 2 * Self::LONGEST_STRIDE
        };
        time::since(self.asked_at, now) >= pause || has_strode(0) || has_strode(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_mixture_of_two_shortcuts_passes_for_whole() {
        let sealed = |seed: u8| {
            let mut one: Shortcut = bytemuck::cast([0_u64; 16]);
            let bytes = bytemuck::bytes_of_mut(&mut one);
            // Two flows of one client differ in little.
            (0..128).step_by(8).for_each(|at| bytes[at + usize::from(seed) % 4] = seed);
            one.seal = one.checksum();
            bytemuck::cast::<_, [u64; 16]>(one)
        };
        let (old, new) = (sealed(1), sealed(2));
        for written in 1..u16::MAX {
            let words: [u64; 16] = core::array::from_fn(|at| if written >> at & 1 == 1 { new[at] } else { old[at] });
            let torn: Shortcut = bytemuck::cast(words);
            assert_ne!(torn.checksum(), torn.seal, "{written:016b}");
        }
    }

    #[test]
    fn a_permit_is_renewed_before_it_lapses_or_its_flow_has_gone_far() {
        let (mut permit, mut asks) = (Permit { first_asked_at: 1, asked_at: 1, ..Permit::default() }, 0);
        for now in 1..seconds(60) {
            assert!(now - permit.asked_at < Permit::TERM);
            if permit.is_due(now, [0; 2]) {
                (permit.asked_at, asks) = (now, asks + 1);
            }
        }
        assert_eq!(asks, 14);
        let is_due = |seq| permit.is_due(permit.asked_at, seq);
        assert_eq!([[1 << 28, 0], [u32::MAX, 0], [1 << 30, 0], [0, 1 << 30]].map(is_due), [false, false, true, true]);
    }
}
