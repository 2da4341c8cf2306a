//! Finds the Services that have ejected backends, and are due an Event.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use shunt_common::node::control;
use shunt_services::ServiceName;

use crate::datapath::{
    kernel::{maps::Maps, port_name::PortName},
    services::ejections::Ejections,
};

/// A pod that is stopping often refuses a few connections. It has left its Service by the time that this has passed.
const REPORT_DELAY: Duration = Duration::from_secs(3);
/// Between one Service's Events from one node.
const QUIET: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Events {
    seen: u32,
    due_at: Option<Instant>,
    reported: BTreeMap<String, Instant>,
}

impl Events {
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
        for backend in Ejections::read(maps)?.members(maps)? {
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
                "probes to {} keep failing, so new connections go to other backends until one succeeds; for details \
                 run `kubectl shunt explain {service}`",
                crate::text::some_of(backends, 5)
            );
            Some((ServiceName::new(namespace, name), message))
        };
        Ok(ejected.into_iter().filter_map(describe).collect())
    }
}
