//! Writes metrics whose values are read at each scrape.

use std::fmt;

use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

use crate::text;

pub struct Page<'a>(pub DescriptorEncoder<'a>);

pub trait Samples<'a>: IntoIterator<Item = (&'a str, u64)> {}

impl<'a, T: IntoIterator<Item = (&'a str, u64)>> Samples<'a> for T {}

impl Page<'_> {
    pub fn single(&mut self, name: &str, help: &str, metric: impl EncodeMetric) -> fmt::Result {
        metric.encode(self.0.encode_descriptor(name, help, None, metric.metric_type())?)
    }

    pub fn counters<'a>(&mut self, name: &str, help: &str, label: &str, samples: impl Samples<'a>) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        samples.into_iter().try_for_each(|(value, count)| {
            ConstCounter::new(count).encode(family.encode_family(&[(label, &*text::printable(value))])?)
        })
    }

    pub fn gauges<'a>(&mut self, name: &str, help: &str, label: &str, samples: impl Samples<'a>) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        samples.into_iter().try_for_each(|(value, count)| {
            ConstGauge::new(count.cast_signed()).encode(family.encode_family(&[(label, value)])?)
        })
    }
}
