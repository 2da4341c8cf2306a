//! Metrics about backends: totals always, and a bounded number of single ones if asked for.

use std::{cmp::Reverse, fmt, net::SocketAddr};

use anyhow::Result;
use prometheus_client::{
    encoding::EncodeMetric,
    metrics::{counter::ConstCounter, gauge::ConstGauge},
};
use shunt_common::node::control;

use super::exposition::Page;
use crate::{
    datapath::{Maps, PortName},
    inspect::{backend::Record, delegated::Uncounted},
    text,
};

const MOST_SHOWN: usize = 1000;

pub struct Backends {
    ejected: usize,
    ejections: u32,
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
        let (mut ejected, mut records) = (0, Vec::new());
        maps.health.scan(|key, health| {
            ejected += usize::from(health.is_ejected());
            records.extend(shows_each.then(|| (*key, Record::of(*health, uncounted.of(key)))));
        })?;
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
        let ejections = maps.read_control(control::EJECTIONS)?;
        Ok(Self { ejected, ejections, shown: shows_each.then_some(shown), left_out })
    }

    pub fn encode(&self, page: &mut Page) -> fmt::Result {
        let help = "Backends that get no new flows from this node, because they keep failing.";
        page.single("shunt_ejected_backends", help, ConstGauge::new(self.ejected as i64))?;
        page.single(
            "shunt_ejections",
            "Times that a backend was ejected.",
            ConstCounter::new(u64::from(self.ejections)),
        )?;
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
