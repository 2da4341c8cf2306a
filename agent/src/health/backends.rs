//! Metrics about backends: totals always, and a bounded number of single ones if asked for.

use std::{cmp::Reverse, collections::HashMap, fmt, net::SocketAddr};

use anyhow::Result;
use prometheus_client::{
    encoding::EncodeMetric,
    metrics::{counter::ConstCounter, gauge::ConstGauge},
};
use shunt_common::{health::Health, node::control};

use super::exposition::Page;
use crate::{
    datapath::{Maps, PortName},
    inspect::{
        backend::{Record, Records},
        delegated::Uncounted,
    },
    text,
};

const MOST_SHOWN: usize = 1000;

pub struct Backends {
    ejected: usize,
    ejections: u32,
    probes: u32,
    /// `None` without `--service-metrics`.
    shown: Option<Vec<Labelled>>,
    left_out: usize,
}

struct Labelled {
    labels: [(&'static str, String); 3],
    record: Record,
}

impl Backends {
    pub fn read(maps: &Maps, shows_each: bool, uncounted: &Uncounted) -> Result<Self> {
        let (all, mut records) = (Records::read(maps, uncounted)?, HashMap::new());
        if shows_each {
            // A backend can be ejected with its node, before it has had a flow.
            records.extend(all.ejected.iter().map(|key| (*key, all.of(key, &Health::default()))));
            maps.health.scan(|key, health| _ = records.insert(*key, all.of(key, health)))?;
        }
        let mut records = Vec::from_iter(records);
        // Those in trouble come first, and then the busiest.
        records.sort_unstable_by_key(|(key, record)| {
            (Reverse((record.ejected, record.recent_failure().is_some(), record.new_flows)), *key)
        });
        let (left_out, mut shown) = (records.len().saturating_sub(MOST_SHOWN), Vec::<Labelled>::new());
        for (key, record) in records.into_iter().take(MOST_SHOWN) {
            if let Some(PortName { service, port }) = PortName::find(maps, key.id)? {
                let backend = SocketAddr::from(key.address).to_string();
                let labels = [("service", service), ("port", port), ("backend", backend)];
                shown.push(Labelled {
                    labels: labels.map(|(name, value)| (name, text::printable(&value).into())),
                    record,
                });
            }
        }
        // A manifest can give two ports one name, and Prometheus refuses a series that comes twice.
        shown.sort_by(|a, b| a.labels.cmp(&b.labels));
        shown.dedup_by(|a, b| a.labels == b.labels);
        let (ejections, probes) = (maps.read_control(control::EJECTIONS)?, maps.read_control(control::PROBES)?);
        Ok(Self { ejected: all.ejected.len(), ejections, probes, shown: shows_each.then_some(shown), left_out })
    }

    pub fn encode(&self, page: &mut Page) -> fmt::Result {
        let help = "Backends that get no new flows from this node, because they fail its probes.";
        page.single("shunt_ejected_backends", help, ConstGauge::new(self.ejected as i64))?;
        page.single(
            "shunt_ejections",
            "Times that a backend was ejected.",
            ConstCounter::new(u64::from(self.ejections)),
        )?;
        let help = "Probes sent to suspected backends, and to their siblings.";
        page.single("shunt_probes", help, ConstCounter::new(u64::from(self.probes)))?;
        let Some(shown) = &self.shown else { return Ok(()) };
        let help = "Backends that have no metrics of their own, because of the limit.";
        page.single("shunt_backends_not_exported", help, ConstGauge::new(self.left_out as i64))?;
        let help = "Open connections from this node to each backend.";
        each(page, shown, "active_connections", help, |one| ConstGauge::new(i64::from(one.active_connections)))?;
        each(page, shown, "ejected", "1 while the backend is ejected.", |one| ConstGauge::new(i64::from(one.ejected)))?;
        each(page, shown, "new_flows", "New flows to each backend.", |one| ConstCounter::new(one.new_flows))?;
        each(page, shown, "refusals", "Connections that each backend refused.", |one| ConstCounter::new(one.refusals))?;
        each(page, shown, "timeouts", "Connections that had no answer in time.", |one| ConstCounter::new(one.timeouts))
    }
}

fn each<M: EncodeMetric>(
    page: &mut Page,
    shown: &[Labelled],
    name: &str,
    help: &str,
    metric: fn(&Record) -> M,
) -> fmt::Result {
    let (name, kind) = (format!("shunt_backend_{name}"), metric(&Record::default()).metric_type());
    let mut family = page.0.encode_descriptor(&name, help, None, kind)?;
    shown.iter().try_for_each(|Labelled { labels, record }| metric(record).encode(family.encode_family(labels)?))
}
