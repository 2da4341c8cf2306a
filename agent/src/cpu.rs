//! What a thread's work has cost.

use std::time::Duration;

use nix::time::ClockId;

/// Of this thread. On a busy machine, a clock would also count the time that it has waited.
pub fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
