//! How far a TCP connection with shortcuts has got, so that its real end can be told from a stray FIN or RST.
//!
//! The kernel's conntrack cannot do that for such a connection: it may believe a stray, and doubt the real one. So the
//! programs keep this record, and the agent corrects conntrack by it. No segment is refused for its number.

use bytemuck::{Pod, Zeroable};

use crate::{
    AddrPort,
    flow::Tuple,
    tcp::{Segment, TcpFlags},
    time::{self, Ticks, seconds},
};

/// With this many open, no further TCP connection gets shortcuts.
pub const MOST_FOLLOWED: u32 = 1 << 15;

/// A *milestone* is a sequence number that is a multiple of this. Only the segments that pass one are recorded.
const MILESTONES_APART: u32 = 1 << 18;
/// A number is believed this near to a recorded one.
const REACH: u32 = 4 * MILESTONES_APART;

/// Strays are reported no more often. The agent acts later than this, and so also undoes those in between.
const STRAYS_APART: Ticks = seconds(1) / 2;

#[inline(always)]
pub const fn passes_milestone(segment: &Segment) -> bool {
    segment.seq % MILESTONES_APART + segment.payload >= MILESTONES_APART
}

/// One direction of the connection.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Sender {
    /// The furthest number that has come near an earlier one. One stray cannot move it.
    confirmed: u32,
    latest: u32,
    /// A word for each sender, since two CPUs may write them at once.
    has_sent_fin: u32,
}

impl Sender {
    #[inline(always)]
    pub const fn at(seq: u32) -> Self {
        Self { confirmed: seq, latest: seq, has_sent_fin: 0 }
    }

    #[inline(always)]
    fn is_near(&self, seq: u32) -> bool {
        let is_near = |known: u32| seq.wrapping_sub(known).wrapping_add(REACH) <= 2 * REACH;
        is_near(self.confirmed) || is_near(self.latest)
    }

    #[inline(always)]
    pub fn follow(&mut self, seq: u32) {
        if seq != self.latest && self.is_near(seq) && seq.wrapping_sub(self.confirmed).cast_signed() > 0 {
            self.confirmed = seq;
        }
        self.latest = seq;
    }
}

/// Its key is the digest of the client's tuple, which is quicker to look up than the tuple.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Progress {
    pub client: Tuple,
    pub backend: AddrPort,
    /// The client, and the backend.
    pub senders: [Sender; 2],
    /// These two are zero for never.
    pub reset_at: Ticks,
    pub stray_at: Ticks,
}

/// What a segment asks of the programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consequence {
    None,
    /// Conntrack may have got it wrong.
    TellAgent,
    /// The connection has ended cleanly.
    Forget,
}

impl Progress {
    /// For a FIN, a RST or a segment that passes a milestone.
    #[inline(always)]
    pub fn note(&mut self, is_reply: bool, segment: &Segment, now: Ticks) -> Consequence {
        let sender = &mut self.senders[usize::from(is_reply)];
        if !segment.has(TcpFlags::FIN | TcpFlags::RST) {
            sender.follow(segment.seq);
        } else if !sender.is_near(segment.seq) {
            if self.stray_at == 0 || time::since(self.stray_at, now) >= STRAYS_APART {
                self.stray_at = now.max(1);
                return Consequence::TellAgent;
            }
        } else if segment.has(TcpFlags::FIN) {
            sender.has_sent_fin = 1;
            if self.fins() == 2 {
                return Consequence::Forget;
            }
        } else if self.reset_at == 0 {
            self.reset_at = now.max(1);
            return Consequence::TellAgent;
        }
        Consequence::None
    }

    #[inline(always)]
    pub const fn fins(&self) -> u32 {
        self.senders[0].has_sent_fin + self.senders[1].has_sent_fin
    }

    /// The agent may be about to close the kernel's entry. It is over before a client repeats its SYN.
    #[inline(always)]
    pub const fn is_just_reset(&self, now: Ticks) -> bool {
        self.reset_at != 0 && time::since(self.reset_at, now) < seconds(1) / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u32 = u32::MAX - 5000;
    const FAR: u32 = 1 << 30;

    fn opened() -> Progress {
        Progress { senders: [Sender::at(START), Sender::at(7)], ..Progress::zeroed() }
    }

    fn segment(offset: u32, payload: u32, flags: TcpFlags) -> Segment {
        Segment { seq: START.wrapping_add(offset), ack: 0, payload, flags }
    }

    fn send(progress: &mut Progress, bytes: core::ops::Range<u32>) {
        for one in bytes.step_by(1448).map(|offset| segment(offset, 1448, TcpFlags::ACK)).filter(passes_milestone) {
            assert_eq!(progress.note(false, &one, 1), Consequence::None);
        }
    }

    fn believes_rst(mut progress: Progress, offset: u32) -> bool {
        assert_eq!(progress.note(false, &segment(offset, 0, TcpFlags::RST), 1), Consequence::TellAgent);
        assert_ne!(progress.reset_at, progress.stray_at);
        progress.reset_at != 0
    }

    #[test]
    fn a_rst_is_believed_only_where_the_stream_is() {
        let mut progress = opened();
        send(&mut progress, 0..50_000_000);
        let believed = [0, 48_000_000, 50_000_000, 52_000_000, FAR].map(|offset| believes_rst(progress, offset));
        assert_eq!(believed, [false, false, true, false, false]);
    }

    #[test]
    fn the_stream_is_found_again_after_a_gap_and_not_lost_to_repeats_or_strays() {
        let mut progress = opened();
        send(&mut progress, 90_000_000..91_000_000);
        send(&mut progress, 0..1_000_000);
        for _ in 0..2 {
            progress.note(false, &segment(FAR, MILESTONES_APART, TcpFlags::ACK), 1);
        }
        assert!(believes_rst(progress, 91_000_000));
    }

    #[test]
    fn it_takes_a_real_fin_from_each_end_to_forget_a_connection() {
        let (mut progress, fin) = (opened(), |offset| segment(offset, 0, TcpFlags::FIN));
        assert_eq!(progress.note(false, &fin(0), 1), Consequence::None);
        let strays = [2, 3, 2 + STRAYS_APART].map(|now| progress.note(true, &fin(FAR), now));
        assert_eq!(strays, [Consequence::TellAgent, Consequence::None, Consequence::TellAgent]);
        assert_eq!(progress.note(true, &fin(5008), 1), Consequence::Forget);
    }
}
