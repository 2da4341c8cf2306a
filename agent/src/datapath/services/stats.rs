//! The agent's own counts, shared between its threads and its metrics.

use std::sync::atomic::{AtomicU64, Ordering};

use super::plan::Usage;

#[derive(Debug, Default)]
pub struct Stats {
    /// Map entries that the periodic check found wrong.
    pub repaired_entries: AtomicU64,
    /// Programs that someone had detached.
    pub repaired_attachments: AtomicU64,
    pub frontends: AtomicU64,
    pub backends: AtomicU64,
    pub source_ranges: AtomicU64,
    pub failed_services: AtomicU64,
}

impl Stats {
    pub fn count_entries(&self, repaired: usize) {
        if repaired > 0 {
            tracing::warn!("repaired {repaired} map entries that differed from the desired state");
            self.repaired_entries.fetch_add(repaired as u64, Ordering::Relaxed);
        }
    }

    pub fn count_attachments(&self, repaired: usize) {
        self.repaired_attachments.fetch_add(repaired as u64, Ordering::Relaxed);
    }

    pub fn set_usage(&self, usage: Usage, failed_services: usize) {
        self.frontends.store(usage.frontends as u64, Ordering::Relaxed);
        self.backends.store(usage.backends as u64, Ordering::Relaxed);
        self.source_ranges.store(usage.source_ranges as u64, Ordering::Relaxed);
        self.failed_services.store(failed_services as u64, Ordering::Relaxed);
    }
}
