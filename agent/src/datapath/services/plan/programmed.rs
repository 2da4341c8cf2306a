//! The planner's memory of one port, and of how much room all ports take.

use std::ops::{Add, Sub};

use shunt_common::service::{Backend, Frontend, FrontendKey, RangeKey, Spares};

use super::{desired::DesiredPort, sets::Set};
use crate::datapath::sizes::Sizes;

/// What the maps hold for one Service port in one family. Everything is sorted by key.
#[derive(Debug, Default)]
pub(super) struct Programmed {
    pub has_name: bool,
    pub frontends: Box<[(FrontendKey, Frontend)]>,
    pub members: Box<[Backend]>,
    pub ranges: Box<[RangeKey]>,
    pub sets: Box<[Set]>,
    pub spares: Option<Box<Spares>>,
    /// The ids of the shared sets that it uses.
    pub tables: Box<[u32]>,
}

impl Programmed {
    pub fn frontend(&self, key: &FrontendKey) -> Option<&Frontend> {
        self.frontends.binary_search_by_key(key, |(key, _)| *key).ok().map(|at| &self.frontends[at].1)
    }

    /// The one at the same address.
    pub fn member(&self, other: &Backend) -> Option<&Backend> {
        self.members.binary_search_by_key(&other.address(), Backend::address).ok().map(|at| &self.members[at])
    }

    /// Drops from `desired` whatever would take new room. Returns whether any frontend is left.
    pub fn restrict(&self, desired: &mut DesiredPort) -> bool {
        // With none of its ranges left, a guarded frontend admits nobody.
        desired.retain(&self.members, &self.ranges);
        desired.frontends.retain(|frontend| self.frontend(&frontend.key).is_some());
        !desired.frontends.is_empty()
    }

    pub fn usage(&self) -> Usage {
        Usage { frontends: self.frontends.len(), backends: self.members.len(), source_ranges: self.ranges.len() }
    }
}

/// Counts of what the `--max` flags limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub frontends: usize,
    pub backends: usize,
    pub source_ranges: usize,
}

impl Usage {
    pub(super) fn of(port: &DesiredPort) -> Self {
        Self { frontends: port.frontends.len(), backends: port.members().len(), source_ranges: port.ranges().len() }
    }

    pub(super) fn total(self) -> usize {
        self.frontends + self.backends + self.source_ranges
    }

    /// The flag whose limit this much more would pass. A change that takes no more room always fits.
    pub(super) fn exceeded_by(self, growth: Self, limits: &Sizes) -> Option<&'static str> {
        let checks = [
            (self.frontends, growth.frontends, limits.frontends, "--max-frontends"),
            (self.backends, growth.backends, limits.backends, "--max-backends"),
            (self.source_ranges, growth.source_ranges, limits.source_ranges, "--max-source-ranges"),
        ];
        checks.into_iter().find(|&(used, more, limit, _)| more > 0 && used + more > limit as usize).map(|check| check.3)
    }

    fn combine(self, other: Self, with: fn(usize, usize) -> usize) -> Self {
        Self {
            frontends: with(self.frontends, other.frontends),
            backends: with(self.backends, other.backends),
            source_ranges: with(self.source_ranges, other.source_ranges),
        }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, usize::saturating_add)
    }
}

/// No count goes below zero.
impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, usize::saturating_sub)
    }
}
