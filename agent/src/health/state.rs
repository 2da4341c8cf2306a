//! What the pages are made from.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant, SystemTime},
};

use prometheus_client::registry::Registry;
use serde_json::Value;
use shunt_services::ServiceName;

use super::metrics::Metrics;

pub struct State {
    /// The datapath carries traffic, whether this agent programmed it or an earlier one.
    pub serving: bool,
    pub node_eligible: bool,
    pub last_sync: Option<SystemTime>,
    pub waiting_since: Option<Instant>,
    pub longest_wait: Duration,
    /// For each healthCheckNodePort, its Service's local endpoints. Only manifests can give one port to several.
    pub health_checks: HashMap<u16, BTreeMap<ServiceName, usize>>,
    pub configz: Value,
    pub metrics: Metrics,
    pub registry: Registry,
}

impl State {
    pub fn is_live(&self) -> bool {
        self.waiting_since.is_none_or(|since| since.elapsed() < self.longest_wait)
    }
}
