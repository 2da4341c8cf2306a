//! Decides when this node takes over one address, and when it lets go. It does no I/O.
//!
//! A node is alive for as long as its programs answer for the address, whatever its agent and the API server do. So the
//! other candidates keep asking it, and the first of them takes over when the answers stop. An address stays where it is
//! for as long as its node may have it.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use shunt_common::neighbour::{BROADCAST, Mac};

/// Between questions that get no answer.
const RETRY: Duration = Duration::from_millis(200);
/// How many the first candidate sends before it takes over. Each later one sends one more, up to [`MOST_EXTRA`].
const QUESTIONS: usize = 2;
const MOST_EXTRA: usize = 8;
const SECOND: Duration = Duration::from_secs(1);
/// The owner asks everyone at each so many of its turns, to find any other machine that has the address.
const TURNS_PER_SEARCH: u32 = 10;
/// A broadcast can be lost.
const ANNOUNCEMENTS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Ask(Mac),
    /// The same, to everyone. Also look for a sign that this node is not the one that is cut off.
    AskWithWitness {
        is_urgent: bool,
    },
    /// Start answering, and announce it.
    Claim,
    Announce,
}

/// Who has sent an answer or an announcement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender {
    pub mac: Mac,
    /// It is one of the cluster's nodes.
    pub is_member: bool,
}

#[derive(Debug)]
pub struct Election {
    own: Mac,
    candidates: Vec<Mac>,
    pub is_mine: bool,
    /// The last other machine that was heard to have the address.
    other: Option<Sender>,
    /// Questions since it last answered.
    unanswered: usize,
    /// Those of them that were sent while the network was known to work.
    missed: usize,
    silent_since: Instant,
    /// It may take the address from a node that is no candidate, but once for each change: two nodes whose views differ
    /// must not take turns for ever.
    may_preempt: bool,
    announcements_left: u8,
    turns: u32,
    pub due_at: Instant,
}

impl Election {
    /// `is_mine` is whether an earlier agent has left the address here.
    pub fn new(own: Mac, is_mine: bool, now: Instant) -> Self {
        Self {
            own,
            candidates: Vec::new(),
            is_mine,
            other: None,
            unanswered: 0,
            missed: 0,
            silent_since: now,
            may_preempt: false,
            announcements_left: 0,
            turns: 0,
            due_at: now,
        }
    }

    /// The other machine that has the address now.
    pub fn answerer(&self) -> Option<Sender> {
        self.other.filter(|_| self.unanswered <= QUESTIONS)
    }

    /// Among the candidates that could take over.
    fn rank(&self) -> Option<usize> {
        let others = self.candidates.iter().filter(|&&mac| self.other.is_none_or(|other| other.mac != mac));
        others.into_iter().position(|&mac| mac == self.own)
    }

    pub fn set_candidates(&mut self, candidates: Vec<Mac>, now: Instant) {
        if self.is_mine && !candidates.contains(&self.own) {
            (self.is_mine, self.other, self.unanswered, self.missed) = (false, None, 0, 0);
        }
        if candidates != self.candidates {
            (self.candidates, self.may_preempt, self.missed) = (candidates, true, 0);
            self.due_at = if self.is_mine { self.due_at } else { now };
        }
    }

    /// For a change of this node's MAC.
    pub fn announce_again(&mut self, now: Instant) {
        (self.announcements_left, self.due_at) = (ANNOUNCEMENTS, now);
    }

    pub fn hear(&mut self, sender: Sender, is_announcement: bool, now: Instant) {
        (self.other, self.unanswered, self.missed) = (Some(sender), 0, 0);
        if is_announcement {
            // The programs have stopped answering.
            (self.is_mine, self.may_preempt) = (false, false);
        }
        if !self.is_mine {
            self.due_at = if self.should_preempt() { now } else { now + self.period() };
        } else if sender.is_member && self.announcements_left == 0 {
            // A node has come back that was thought dead.
            (self.announcements_left, self.due_at) = (1, now);
        }
    }

    fn should_preempt(&self) -> bool {
        let is_unfit = |other: Sender| other.is_member && !self.candidates.contains(&other.mac);
        self.may_preempt && self.rank() == Some(0) && self.other.is_some_and(is_unfit)
    }

    /// Only the first few need to notice quickly.
    fn period(&self) -> Duration {
        SECOND
            * match self.rank() {
                Some(..3) => 1,
                Some(..16) => 2,
                _ => 30,
            }
    }

    /// Call it at [`Self::due_at`]. `witnessed_at` is when the network was last seen to work.
    pub fn step(&mut self, now: Instant, witnessed_at: Option<Instant>) -> Step {
        if self.is_mine {
            return self.defend(now);
        }
        let rank = self.rank();
        if self.should_preempt() || rank.is_some_and(|rank| self.missed >= QUESTIONS + rank.min(MOST_EXTRA)) {
            (self.is_mine, self.may_preempt, self.missed, self.unanswered) = (true, false, 0, QUESTIONS + 1);
            (self.announcements_left, self.due_at) = (ANNOUNCEMENTS - 1, now + RETRY);
            return Step::Claim;
        }
        if self.unanswered == 0 {
            self.silent_since = now;
        }
        self.unanswered = self.unanswered.saturating_add(1);
        let is_connected = self.candidates.len() == 1 || witnessed_at.is_some_and(|at| at > self.silent_since);
        self.missed += usize::from(is_connected && rank.is_some());
        let has_waited_long = self.unanswered > 2 * (QUESTIONS + MOST_EXTRA) && self.missed == 0;
        self.due_at =
            now + if has_waited_long || rank.is_none() && self.unanswered > QUESTIONS { self.period() } else { RETRY };
        match self.other {
            Some(other) if self.unanswered == 1 => Step::Ask(other.mac),
            _ if is_connected || rank.is_none() => Step::Ask(BROADCAST),
            _ => Step::AskWithWitness { is_urgent: self.unanswered > 2 },
        }
    }

    fn defend(&mut self, now: Instant) -> Step {
        if self.announcements_left > 0 {
            self.announcements_left -= 1;
            self.due_at = now + SECOND;
            return Step::Announce;
        }
        let searches = self.turns.is_multiple_of(TURNS_PER_SEARCH);
        (self.turns, self.unanswered) = (self.turns.wrapping_add(1), self.unanswered.saturating_add(1));
        self.due_at = now + if self.other.is_some() { SECOND } else { SECOND * TURNS_PER_SEARCH };
        Step::Ask(self.other.filter(|_| !searches).map_or(BROADCAST, |other| other.mac))
    }
}
