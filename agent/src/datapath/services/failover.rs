//! The agent's part in failover: it clears out the backends' records, and reports ejections. The programs do the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use shunt_common::{
    health::{Health, MOST_RECORDS},
    node::control,
    service::MemberKey,
};
use shunt_services::ServiceName;

use crate::datapath::kernel::{maps::Maps, port_name::PortName};

/// A pod that is stopping often refuses a few connections. It has left its Service by the time that this has passed.
const REPORT_DELAY: Duration = Duration::from_secs(3);
/// Between one Service's Events from one node.
const QUIET: Duration = Duration::from_secs(600);

/// Forgets the failures of endpoints that have become ready again.
pub fn forget_failures(maps: &Maps, readmitted: &[MemberKey]) -> Result<()> {
    for backend in readmitted {
        // Only the programs can change a record without losing a count, so it goes whole.
        if maps.health.get(backend)?.is_some_and(|health| health.failures != 0) {
            maps.health.delete(backend)?;
        }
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

/// Finds the Services that have ejected backends, and are due an Event.
#[derive(Default)]
pub struct Ejections {
    seen: u32,
    due_at: Option<Instant>,
    reported: BTreeMap<String, Instant>,
}

impl Ejections {
    /// Each Service with its message. Nodes that eject the same backends word it alike, and so share one Event.
    pub fn poll(&mut self, maps: &Maps) -> Result<Vec<(ServiceName, String)>> {
        let (now, count) = (Instant::now(), maps.read_control(control::EJECTIONS)?);
        if self.due_at.is_none() && std::mem::replace(&mut self.seen, count) != count {
            self.due_at = Some(now + REPORT_DELAY);
        }
        if self.due_at.take_if(|due| *due <= now).is_none() {
            return Ok(Vec::new());
        }
        self.reported.retain(|_, at| now - *at < QUIET);
        let mut ejected = BTreeMap::<String, BTreeSet<SocketAddr>>::new();
        for (backend, _) in maps.health.entries()?.iter().filter(|(_, health)| Health::is_ejected(health)) {
            if let Some(name) =
                PortName::find(maps, backend.id)?.filter(|name| !self.reported.contains_key(&name.service))
            {
                ejected.entry(name.service).or_default().insert(backend.address.into());
            }
        }
        self.reported.extend(ejected.keys().map(|service| (service.clone(), now)));
        let describe = |(service, backends): (String, BTreeSet<_>)| {
            let (namespace, name) = service.split_once('/')?;
            let message = format!(
                "connections to {} keep failing, so new ones go to other backends until a trial succeeds; for details \
                 run `kubectl shunt explain {service}`",
                crate::text::some_of(backends, 5)
            );
            Some((ServiceName::new(namespace, name), message))
        };
        Ok(ejected.into_iter().filter_map(describe).collect())
    }
}
