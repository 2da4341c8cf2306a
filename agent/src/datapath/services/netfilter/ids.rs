//! Hands out the numbers by which a directive names a backend.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use shunt_common::netfilter::{BackendId, Directive};

use crate::datapath::kernel::maps::Maps;

/// Counts upwards, so that an id which a packet or a socket still bears does not soon mean another backend.
#[derive(Default)]
pub struct Ids {
    last: BackendId,
    /// Those that were in use when the count last wrapped.
    taken: HashSet<BackendId>,
}

impl Ids {
    pub fn skip_to(&mut self, in_use: BackendId) {
        if !self.taken.contains(&in_use) {
            self.last = self.last.max(in_use);
        }
    }

    /// They must be in the `backend_ids` map before the next call.
    pub fn take(&mut self, maps: &Maps, count: usize) -> Result<Vec<BackendId>> {
        let mut ids = self.next(count);
        if ids.len() < count {
            (self.last, self.taken) = (0, maps.backend_ids.entries()?.into_iter().map(|(_, id)| id).collect());
            ids = self.next(count);
        }
        ensure!(ids.len() == count, "there are more than {} backends", Directive::NUMBER_MASK - Directive::FIRST_ID);
        self.last = ids.last().copied().unwrap_or(self.last);
        Ok(ids)
    }

    fn next(&self, count: usize) -> Vec<BackendId> {
        let candidates = self.last.saturating_add(1).max(Directive::FIRST_ID)..=Directive::NUMBER_MASK;
        candidates.filter(|id| !self.taken.contains(id)).take(count).collect()
    }
}
