//! How far a TCP connection with shortcuts has got, so that its real end can be told from a stray FIN or RST.
//!
//! The kernel's conntrack cannot do that for such a connection: it would believe any. So the programs keep a record of
//! each direction, and drop a stray before conntrack sees it.
//!
//! Either record can vouch for a real FIN or RST: the sender's by what it has sent, and the other's by what has been
//! acknowledged. So one that is wrong cannot keep a connection from closing.

use bytemuck::{Pod, Zeroable};

use crate::{
    flow::Tuple,
    tcp::{Segment, TcpFlags},
    time::{self, Ticks, seconds},
};

/// Each connection has two. With this many, no further TCP connection gets shortcuts.
pub const MOST_RECORDS: u32 = 1 << 15;

/// A segment that is no further ahead than this follows some loss.
const MOST_LOST: u32 = 1 << 20;
/// One that is no further behind than this is a repeat.
const MOST_IN_FLIGHT: u32 = 1 << 25;
/// How far ahead a FIN may be. One that follows a longer gap gets through when it is repeated.
const FIN_LEAD: u32 = 1 << 16;

/// One direction. Its key is the digest of `tuple`, which is quicker to look up than the tuple.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Progress {
    /// Of this direction's segments as they arrive, and of the other's.
    pub tuple: Tuple,
    pub other: Tuple,
    /// The end of the furthest segment.
    next_seq: u32,
    /// The end and the acknowledgement of the latest.
    latest_end: u32,
    acked: u32,
    /// Zero for never. Both directions have it.
    pub reset_at: Ticks,
    has_sent_fin: u32,
    is_reply: u32,
}

/// What a segment that is not plain means for its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stray,
    /// A RST that is a little ahead. It is a stray, or the data before it was lost.
    Doubtful,
    /// The agent should see to it that conntrack knows.
    Reset,
    /// Both ends have sent a FIN, or another connection begins.
    Over,
    NothingNew,
}

impl Progress {
    /// Sets all but the tuples.
    #[inline(always)]
    pub const fn start(&mut self, is_reply: bool, next_seq: u32, acked: u32) {
        (self.next_seq, self.latest_end, self.acked) = (next_seq, next_seq, acked);
        (self.reset_at, self.has_sent_fin, self.is_reply) = (0, 0, is_reply as u32);
    }

    #[inline(always)]
    pub const fn client(&self) -> &Tuple {
        if self.is_reply != 0 { &self.other } else { &self.tuple }
    }

    /// The number of a keepalive that this direction's sender would answer.
    #[inline(always)]
    pub const fn already_acked(&self) -> u32 {
        self.acked.wrapping_sub(1)
    }

    /// For a plain segment. It takes two in a row to move the record far.
    #[inline(always)]
    pub const fn advance(&mut self, segment: &Segment) {
        let end = segment.seq.wrapping_add(segment.payload);
        let is_repeat = self.next_seq.wrapping_sub(end) <= MOST_IN_FLIGHT;
        if end.wrapping_sub(self.next_seq) <= MOST_LOST || !is_repeat && end.wrapping_sub(self.latest_end) <= MOST_LOST
        {
            self.next_seq = end;
        }
        (self.latest_end, self.acked) = (end, segment.ack);
    }

    #[inline(always)]
    pub fn end(&mut self, other: &mut Self, segment: &Segment, now: Ticks) -> Ending {
        if segment.has(TcpFlags::SYN) {
            return Ending::Over;
        }
        if self.reset_at != 0 || !segment.has(TcpFlags::FIN | TcpFlags::RST) {
            return Ending::NothingNew;
        }
        if segment.has(TcpFlags::RST) {
            if !self.expects(other, segment.seq, 0) {
                let may_follow_loss =
                    segment.has(TcpFlags::ACK) && segment.seq.wrapping_sub(self.next_seq) <= MOST_LOST;
                return if may_follow_loss { Ending::Doubtful } else { Ending::Stray };
            }
            (self.reset_at, other.reset_at) = (now.max(1), now.max(1));
            return Ending::Reset;
        }
        if !self.expects(other, segment.seq, FIN_LEAD) && !self.expects(other, segment.end(), 0) {
            return Ending::Stray;
        }
        (self.next_seq, self.acked, self.has_sent_fin) = (segment.end(), segment.ack, 1);
        if other.has_sent_fin == 0 { Ending::NothingNew } else { Ending::Over }
    }

    /// Whether the receiver could be waiting for this number, or for one up to `lead` before it.
    #[inline(always)]
    fn expects(&self, other: &Self, seq: u32, lead: u32) -> bool {
        // After a FIN, some stacks give a RST the FIN's own number.
        let is_within = |first: u32, more: u32| seq.wrapping_sub(first).wrapping_add(1) <= more + 1;
        let in_flight = self.next_seq.wrapping_sub(other.acked);
        is_within(self.next_seq, lead)
            || is_within(other.acked, if in_flight <= MOST_IN_FLIGHT { in_flight } else { 0 })
    }

    /// The agent may be about to close the kernel's entry. It is over before a client repeats its SYN.
    #[inline(always)]
    pub const fn is_just_reset(&self, now: Ticks) -> bool {
        self.reset_at != 0 && time::since(self.reset_at, now) < seconds(1) / 2
    }
}

#[cfg(test)]
mod tests {
    use super::{Ending::*, *};

    const START: u32 = u32::MAX - 5000;
    const FAR: u32 = 1 << 30;

    /// The client sends, and the backend acknowledges. Numbers count from `START`.
    #[derive(Clone, Copy)]
    struct Upload {
        client: Progress,
        backend: Progress,
    }

    fn segment(offset: u32, payload: u32, flags: TcpFlags) -> Segment {
        Segment { seq: START.wrapping_add(offset), ack: 7, payload, flags }
    }

    impl Upload {
        fn new() -> Self {
            let [mut client, mut backend] = [Progress::zeroed(); 2];
            client.start(false, START, 7);
            backend.start(true, 7, START);
            Self { client, backend }
        }

        fn sent(mut self, bytes: core::ops::Range<u32>) -> Self {
            bytes.step_by(1000).for_each(|offset| self.client.advance(&segment(offset, 1000, TcpFlags::ACK)));
            self
        }

        fn acked(mut self, offset: u32) -> Self {
            self.backend.advance(&Segment {
                seq: 7,
                ack: START.wrapping_add(offset),
                payload: 0,
                flags: TcpFlags::ACK,
            });
            self
        }

        fn rst(mut self, offset: u32) -> Ending {
            self.client.end(&mut self.backend, &segment(offset, 0, TcpFlags::RST | TcpFlags::ACK), 1)
        }

        fn fin(&mut self, offset: u32, payload: u32) -> Ending {
            self.client.end(&mut self.backend, &segment(offset, payload, TcpFlags::FIN), 1)
        }
    }

    #[test]
    fn only_the_exact_rst_ends_an_idle_connection() {
        let idle = Upload::new().sent(0..50_000).acked(50_000);
        assert_eq!([0, 49_998, 50_000, 50_001, FAR].map(|at| idle.rst(at)), [Stray, Stray, Reset, Doubtful, Stray]);
    }

    #[test]
    fn a_rst_may_be_anywhere_in_what_is_in_flight() {
        let busy = Upload::new().sent(0..9_000_000).acked(1_000_000).sent(1_000_000..1_010_000);
        let endings = [900_000, 1_000_000, 5_000_000, 9_000_000, 9_001_000].map(|at| busy.rst(at));
        assert_eq!(endings, [Stray, Reset, Reset, Reset, Doubtful]);
    }

    #[test]
    fn the_stream_is_found_again_after_a_gap_and_not_lost_to_a_stray() {
        for gap in [90_000_000, 3 * FAR] {
            let found = Upload::new().sent(gap..gap + 2000).sent(FAR..FAR + 1);
            assert_eq!([gap + 2000, FAR + 1000].map(|at| found.rst(at)), [Reset, Stray]);
        }
    }

    #[test]
    fn either_record_vouches_for_the_real_end() {
        let right = Upload::new().sent(0..5000).acked(5000);
        for mut misled in [right.sent(FAR..FAR + 2000), right.sent(9000..10_000), right.acked(FAR), right.acked(6000)] {
            assert_eq!((misled.rst(5000), misled.fin(5000, 0)), (Reset, NothingNew));
        }
    }

    #[test]
    fn a_fin_may_follow_some_loss_or_be_repeated_with_its_data() {
        let mut upload = Upload::new().sent(0..5000);
        assert_eq!([200_000, 8000].map(|at| upload.fin(at, 1000)), [Stray, NothingNew]);
        assert_eq!(upload.acked(8500).fin(8000, 1000), NothingNew);
        assert_eq!([9000, 9001].map(|at| upload.acked(9001).rst(at)), [Reset; 2]);
    }

    #[test]
    fn it_takes_a_real_fin_from_each_end_to_close_a_connection() {
        let mut upload = Upload::new();
        assert_eq!(upload.fin(0, 0), NothingNew);
        let fin = |seq| Segment { seq, ack: START + 1, payload: 0, flags: TcpFlags::FIN };
        assert_eq!([FAR, FAR, 7].map(|seq| upload.backend.end(&mut upload.client, &fin(seq), 1)), [Stray, Stray, Over]);
    }
}
