//! The agent's half of failover: traffic raises a suspicion, and only the node's own probe convicts.
//!
//! The programs put suspicions in a ring. The prober's thread tries each suspect by the rules in `trials`, and writes
//! the verdicts in the `ejected` map. Those lapse unless a failed probe renews them, and a new agent tries them again.

mod events;
mod facts;
mod probe;
mod prober;
#[cfg(test)]
mod tests;
mod trials;
mod unanswered;

use std::{
    collections::HashSet,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::Result;
pub use events::Events;
use nix::sys::eventfd::{EfdFlags, EventFd};
use prober::Prober;
use shunt_common::{
    failover::{self, AVOIDANCE},
    health::MOST_RECORDS,
    service::{MemberKey, PortId},
    time,
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{
    kernel::maps::{self, Maps},
    services::plan::Plan,
};

/// What a plan does to members.
struct Notice {
    readmitted: Vec<MemberKey>,
    dropped: Vec<MemberKey>,
    removed: Vec<MemberKey>,
}

pub struct Failover {
    notices: mpsc::Sender<Notice>,
    bell: Arc<EventFd>,
    /// One for each change of the `ejected` map, with the ports that have a newly ejected backend.
    pub reports: UnboundedReceiver<HashSet<PortId>>,
}

impl Failover {
    pub fn start(maps: &Maps, scope: &str) -> Result<Self> {
        let ((notices, inbox), (outbox, reports)) = (mpsc::channel(), unbounded_channel());
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
        let (prober, inbox) = (Prober::open(maps.folder(), scope)?, (inbox, bell.clone()));
        thread::Builder::new().name("failover".into()).spawn(move || prober.run(inbox, &outbox))?;
        Ok(Self { notices, bell, reports })
    }

    /// Follows the writing of a plan.
    pub fn follow(&self, maps: &Maps, plan: &Plan) -> Result<()> {
        pardon(maps, &plan.readmitted)?;
        let (readmitted, mut dropped, removed) = (plan.readmitted.clone(), Vec::new(), plan.removed_members());
        for member in &plan.dropped {
            // With no record, it has had no connection from this node.
            dropped.extend(maps.health.get(member)?.map(|_| *member));
        }
        // Another pod may get the address.
        maps.health.delete_all(&removed)?;
        if !(readmitted.is_empty() && dropped.is_empty() && removed.is_empty()) {
            // The thread ends only after this value.
            let _ = self.notices.send(Notice { readmitted, dropped, removed });
            self.bell.write(1)?;
        }
        Ok(())
    }
}

/// Endpoints that have become ready again get new flows at once. They keep their counts.
fn pardon(maps: &Maps, readmitted: &[MemberKey]) -> Result<()> {
    let mut avoided = HashSet::new();
    for member in readmitted {
        maps.ejected.delete_all(&[member.address, failover::whole(member.address.addr)])?;
        if maps.health.get(member)?.is_some_and(|health| time::since(health.suspected_at, maps::now()) < 2 * AVOIDANCE)
        {
            avoided.insert(failover::avoidance_key(0, member) as u32);
        }
    }
    if !avoided.is_empty() {
        let keys = maps.avoided.entries()?.into_iter().map(|(key, _)| key);
        maps.avoided.delete_all(&Vec::from_iter(keys.filter(|&key| avoided.contains(&(key as u32)))))?;
    }
    Ok(())
}

/// Removes the records that a late flow made for a removed endpoint; and idle ones, if the map is nearly full.
pub fn prune(maps: &Maps) -> Result<()> {
    let records = maps.health.entries()?;
    let is_crowded = records.len() > MOST_RECORDS as usize * 3 / 4;
    let mut unwanted = Vec::new();
    for (backend, health) in records {
        if is_crowded && health.load() == 0 && health.failures == 0 || maps.services.members.get(&backend)?.is_none() {
            unwanted.push(backend);
        }
    }
    Ok(maps.health.delete_all(&unwanted)?)
}
