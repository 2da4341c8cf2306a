//! Counts the flows that netfilter carries, which takes a walk of the kernel's conntrack.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{
    cpu::cpu_time,
    datapath::Maps,
    inspect::delegated::{self, Stage, Uncounted},
};

/// A walk that takes more CPU time is not repeated at every scrape, so that it costs at most 1% of a core.
const QUICK: Duration = Duration::from_millis(150);

#[derive(Debug, Default)]
pub struct Census {
    /// Under the names that shunt's own conntrack has for its states.
    pub by_state: [(&'static str, i64); 3],
    pub uncounted: Uncounted,
    good_until: Option<Instant>,
}

impl Census {
    pub fn refresh(&mut self, maps: &Maps) -> Result<()> {
        let began = Instant::now();
        if self.good_until.is_some_and(|until| began < until) {
            return Ok(());
        }
        let before = cpu_time();
        let (mut by_state, mut uncounted) = ([("opening", 0), ("established", 0), ("closed", 0)], Uncounted::default());
        delegated::visit(maps, |one| {
            let index = match one.stage() {
                Stage::Opening => 0,
                Stage::Established | Stage::Closing => 1,
                Stage::Closed => 2,
            };
            by_state[index].1 += 1;
            uncounted.add(&one);
        })?;
        let took = cpu_time() - before;
        *self = Self { by_state, uncounted, good_until: (took > QUICK).then(|| began + 100 * took) };
        Ok(())
    }
}
