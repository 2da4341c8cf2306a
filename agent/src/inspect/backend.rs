//! What this node has seen of a backend, for `services` and `explain`.

use anyhow::Result;
use serde::Serialize;
use shunt_common::{
    AddrPort,
    health::{Handshake, Health},
    service::{MemberKey, PortId},
    time,
};

use super::{
    delegated::Uncounted,
    output::{BAD, Cell, DOUBTFUL, cell, plural, styled},
    programmed,
};
use crate::datapath::{Maps, kernel::maps};

/// A failure older than this says little of the backend now.
const RECENT_SECONDS: u64 = 300;

pub const HEADINGS: [&str; 5] = ["ACTIVE", "NEW", "REFUSED", "TIMEOUTS", "STATE"];

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub active_connections: u32,
    pub new_flows: u64,
    pub refusals: u64,
    pub timeouts: u64,
    pub ejected: bool,
    /// `None` if its last connection succeeded.
    pub failing: Option<Failing>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Failing {
    pub in_a_row: u32,
    /// `refused` or `timeout`.
    pub last: &'static str,
    pub seconds_ago: u64,
    /// They were all one client's, so the backend may serve the others.
    pub one_client: bool,
}

impl Record {
    pub fn read(maps: &Maps, uncounted: &Uncounted, id: PortId, address: AddrPort) -> Result<Self> {
        let key = MemberKey { id, address };
        Ok(Self::of(maps.health.get(&key)?.unwrap_or_else(bytemuck::Zeroable::zeroed), uncounted.of(&key)))
    }

    pub fn of(mut health: Health, uncounted: u32) -> Self {
        // The programs would do this at the backend's next flow.
        let (now, since) = (maps::now(), health.silent_since);
        let unjudged = health.judge_silence(now);
        let failing = (health.failures != 0).then(|| Failing {
            in_a_row: health.failures,
            last: Handshake(health.last_failure as u8).label(),
            seconds_ago: programmed::seconds(time::since(if unjudged == 0 { health.failed_at } else { since }, now)),
            one_client: health.has_other_clients == 0,
        });
        Self {
            active_connections: health.active.max(0).cast_unsigned() + uncounted,
            new_flows: health.new_flows,
            refusals: health.refusals + u64::from(unjudged),
            timeouts: health.timeouts,
            ejected: health.is_ejected(),
            failing,
        }
    }

    pub fn recent_failure(&self) -> Option<&Failing> {
        self.failing.as_ref().filter(|failing| self.ejected || failing.seconds_ago < RECENT_SECONDS)
    }

    /// Under [`HEADINGS`].
    pub fn cells(&self) -> [Cell; 5] {
        let state = match self.recent_failure() {
            Some(_) if self.ejected => styled("ejected", BAD),
            Some(_) => styled("failing", DOUBTFUL),
            None => cell("ok"),
        };
        [cell(self.active_connections), cell(self.new_flows), cell(self.refusals), cell(self.timeouts), state]
    }
}

impl Failing {
    pub fn describe(&self) -> String {
        let how = if self.last == Handshake::REFUSED.label() { "was refused" } else { "timed out" };
        let whose = if self.one_client { " from one client" } else { "" };
        let count = plural(self.in_a_row as usize, "connection");
        format!("{count} in a row{whose} failed; the last {how} {} s ago", self.seconds_ago)
    }
}
