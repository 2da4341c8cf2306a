//! What this node has seen of a backend, and when that ejects it from new flows. `docs/failover.md` has the rules.
//!
//! All CPUs change a [`Health`] with no lock. Its counters are changed atomically, by the programs. A lost update to
//! any other field only moves an ejection by a flow.

#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::{Addr, Port},
    hash,
    macros::{codes, flags},
    service::{MemberKey, Translation},
    time::{self, Ticks, seconds},
};

/// How many backends one node keeps a record of.
pub const MOST_RECORDS: u32 = 1 << 17;
/// This many failures in a row eject a backend.
pub const FAILURES_TO_EJECT: u32 = 3;
/// How many of a Service's backends count towards "half" and "all".
pub const MOST_SURVEYED: u32 = 256;
/// How often one connection may be given another backend.
pub const MOST_MOVES: u16 = 2;

/// A second, less what a coarse clock may lose of it.
const PATIENCE: Ticks = seconds(1) - 3;
const PATIENCE_WHEN_SLOW: Ticks = seconds(3) - 3;
const SLOW_FOR: Ticks = seconds(30);
const FIRST_TRIAL: Ticks = seconds(5);
const LONGEST_TRIAL_WAIT: Ticks = seconds(30);
/// A DSR client whose SYN had no answer has repeated it by now.
const SILENCE: Ticks = seconds(5) / 4;

codes! {
    /// How a TCP connection's opening went.
    Handshake {
        UNKNOWN = 0, "unknown";
        CONNECTED = 1, "connected";
        REFUSED = 2, "refused";
        TIMEOUT = 3, "timeout";
    }
}

/// A hash of a client's address, or of a socket's network namespace.
pub type ClientId = u32;

#[inline(always)]
pub const fn client_id(client: &Addr) -> ClientId {
    hash::endpoint(client, Port(0), 4)
}

flags! {
    WatchFlags: u16 {
        /// This node chose the flow's backend, and counts the flow.
        const WATCHED = 1;
        /// Its handshake is over, one way or the other.
        const SETTLED = 1 << 1;
        /// It has counted as a failure. After a timeout it may yet connect.
        const FAILED = 1 << 2;
        /// Its application closed the socket during the handshake.
        const ABANDONED = 1 << 3;
        /// Its socket was translated for a ClusterIP.
        const TO_CLUSTER_IP = 1 << 4;
    }
}

/// What one flow has added to its backend's [`Health`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Watch {
    /// The [`Health::serial`] of the record that counts it as active, or zero. It changes only atomically.
    pub counted_in: u32,
    pub flags: WatchFlags,
    /// How many backends the connection has left behind.
    pub moves: u16,
}

/// A TCP socket that a hook has given a backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Connection {
    /// From the frontend to itself, if netfilter is to translate.
    pub translation: Translation,
    pub backend: MemberKey,
    pub watch: Watch,
    pub client: ClientId,
    pub opened_at: Ticks,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Health {
    pub new_flows: u64,
    pub refusals: u64,
    pub timeouts: u64,
    pub ejections: u64,
    /// It can be below zero for a moment.
    pub active: i32,
    /// Random, and never zero. A flow that an earlier record counted must not be taken off this one.
    pub serial: u32,

    /// In a row.
    pub failures: u32,
    /// A [`Handshake`].
    pub last_failure: u32,
    pub failed_at: Ticks,
    pub last_client: ClientId,
    /// Non-zero if those failures are not all one client's.
    pub has_other_clients: u32,
    /// When it last came back from [`FAILURES_TO_EJECT`] or more, or zero.
    pub recovered_at: Ticks,
    /// Its last answer took over a second.
    pub slow_until: Ticks,

    /// The last [`Survey::verdict`], and the tick in which it was made.
    pub verdict: u32,
    pub judged_at: Ticks,
    /// When the next trial is due: for other clients, and for `last_client`, who must not use up theirs.
    pub trial_at: [Ticks; 2],
    pub trial_wait: Ticks,

    /// DSR flows since the last that connected, whose clients have sent only one SYN; and the first of them.
    pub silent: u32,
    pub silent_since: Ticks,
    pub silent_client: ClientId,
    /// Zero. A later release may use these.
    pub spare: [u32; 3],
}

impl Health {
    /// Its last flow failed, as far as this client should care.
    #[inline(always)]
    pub const fn has_failed(&self, client: ClientId) -> bool {
        self.failures != 0 && (self.has_other_clients != 0 || self.last_client == client)
    }

    #[inline(always)]
    pub const fn keeps_failing(&self, client: ClientId) -> bool {
        self.failures >= FAILURES_TO_EJECT && self.has_failed(client)
    }

    /// For every client, or for the only one that it has failed.
    #[inline(always)]
    pub const fn is_ejected(&self) -> bool {
        self.failures >= FAILURES_TO_EJECT && self.verdict != 0
    }

    #[inline(always)]
    pub const fn is_slow(&self, now: Ticks) -> bool {
        time::is_pending(self.slow_until, now, 2 * SLOW_FOR)
    }

    /// A flow that has had no answer for this long has failed.
    #[inline(always)]
    pub const fn is_overdue(&self, waited: Ticks, now: Ticks) -> bool {
        waited >= if self.is_slow(now) { PATIENCE_WHEN_SLOW } else { PATIENCE }
    }

    /// What least-connections goes by.
    #[inline(always)]
    pub const fn load(&self) -> u32 {
        (if self.active > 0 { self.active as u32 } else { 0 }).wrapping_add(self.silent)
    }

    #[inline(always)]
    pub const fn succeed(&mut self, waited: Ticks, now: Ticks) {
        self.slow_until = if waited >= PATIENCE { now.wrapping_add(SLOW_FOR) } else { 0 };
        if self.failures >= FAILURES_TO_EJECT {
            self.recovered_at = now;
        }
        (self.failures, self.verdict, self.silent) = (0, 0, 0);
    }

    #[inline(always)]
    pub const fn fail(&mut self, how: Handshake, flows: u32, client: ClientId, now: Ticks) {
        if self.failures == 0 {
            self.has_other_clients = 0;
        } else if self.last_client != client {
            self.has_other_clients = 1;
        }
        if self.failures < FAILURES_TO_EJECT {
            (self.trial_at, self.trial_wait) = ([now.wrapping_add(FIRST_TRIAL); 2], FIRST_TRIAL);
        }
        self.failures = self.failures.saturating_add(flows);
        (self.last_failure, self.failed_at, self.last_client) = (how.0 as u32, now, client);
        // The next flow must not go by an older verdict.
        self.judged_at = now.wrapping_sub(1);
    }

    /// Whether this flow should go to the ejected backend all the same.
    #[inline(always)]
    pub const fn take_trial(&mut self, client: ClientId, now: Ticks) -> bool {
        let is_last_client = client == self.last_client;
        let due = if is_last_client { self.trial_at[1] } else { self.trial_at[0] };
        if time::is_pending(due, now, 2 * LONGEST_TRIAL_WAIT) {
            return false;
        }
        let doubled = self.trial_wait.wrapping_mul(2);
        self.trial_wait = if doubled < LONGEST_TRIAL_WAIT { doubled } else { LONGEST_TRIAL_WAIT };
        self.trial_at[1] = now.wrapping_add(self.trial_wait);
        if !is_last_client {
            self.trial_at[0] = self.trial_at[1];
        }
        true
    }

    /// Notes a new DSR flow, whose answer this node will not see.
    #[inline(always)]
    pub const fn expect_next_packet(&mut self, client: ClientId, now: Ticks) {
        if self.silent == 0 {
            (self.silent_since, self.silent_client) = (now, client);
        }
        self.silent = self.silent.wrapping_add(1);
    }

    /// A DSR client that neither goes on nor repeats its SYN has been refused. Returns how many have been.
    #[inline(always)]
    pub const fn judge_silence(&mut self, now: Ticks) -> u32 {
        let flows = self.silent;
        if flows == 0 || time::since(self.silent_since, now) < SILENCE || self.is_slow(now) {
            return 0;
        }
        self.silent = 0;
        self.fail(Handshake::REFUSED, flows, self.silent_client, now);
        flows
    }
}

/// Decides, from a Service's other backends, whether one that keeps failing is to blame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Survey {
    client: ClientId,
    is_for_all_clients: u32,
    failed_at: Ticks,
    others: u32,
    working: u32,
    ejected: u32,
}

impl Survey {
    #[inline(always)]
    pub const fn about(suspect: &Health) -> Self {
        let &Health { last_client: client, has_other_clients: is_for_all_clients, failed_at, .. } = suspect;
        Self { client, is_for_all_clients, failed_at, others: 0, working: 0, ejected: 0 }
    }

    /// Counts another backend. One with no record has never failed.
    #[inline(always)]
    pub const fn count(&mut self, other: Option<&Health>, now: Ticks) {
        self.others += 1;
        let Some(other) = other else {
            self.working += 1;
            return;
        };
        let concerns_the_same_clients = other.has_other_clients != 0 || self.is_for_all_clients == 0;
        if other.keeps_failing(self.client) && concerns_the_same_clients {
            self.ejected += other.is_ejected() as u32;
        // One that recovered after the suspect's last failure may have shared its outage, so it does not count.
        } else if other.recovered_at == 0 || time::since(other.recovered_at, now) > time::since(self.failed_at, now) {
            self.working += 1;
        }
    }

    /// Whether to eject it: some other backend works, and no more than half would be out.
    #[inline(always)]
    pub const fn verdict(&self) -> bool {
        self.working != 0 && 2 * self.ejected < self.others
    }
}
