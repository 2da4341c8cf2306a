//! Holds a thread to a share of one CPU, without slowing its answer to an occasional change.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

/// The rest that a thread may owe before it has to take any.
const BURST: Duration = Duration::from_secs(5);

pub struct Throttle {
    rest_factor: u32,
    longest_rest: Duration,
    rest_owed_until: Instant,
}

impl Throttle {
    /// Under steady work, the thread runs for one part in `rest_factor`.
    pub fn new(rest_factor: u32, longest_rest: Duration) -> Self {
        Self { rest_factor, longest_rest, rest_owed_until: Instant::now() }
    }

    /// Does the work, and returns how long to rest after it.
    ///
    /// Only CPU time counts. While netfilter's rules change, a reader mostly waits for the kernel, and that is just when
    /// the next change is likely.
    pub fn run(&mut self, work: impl FnOnce()) -> Duration {
        let before = cpu_time();
        work();
        self.charge(cpu_time().saturating_sub(before), Instant::now())
    }

    fn charge(&mut self, worked: Duration, now: Instant) -> Duration {
        let owed = self.rest_owed_until.saturating_duration_since(now) + self.rest_factor * worked;
        let rest = owed.saturating_sub(BURST).min(self.longest_rest);
        self.rest_owed_until = now + owed.min(BURST + rest);
        rest
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Duration = Duration::from_secs(30);

    /// The rest after each piece of work, where each follows the last rest at once. All are in milliseconds.
    fn rests(work: &[u64]) -> Vec<u128> {
        let (mut throttle, mut now) = (Throttle::new(20, LONGEST), Instant::now());
        let rest_after = |&worked| {
            let worked = Duration::from_millis(worked);
            now += worked;
            let rest = throttle.charge(worked, now);
            now += rest;
            rest.as_millis()
        };
        work.iter().map(rest_after).collect()
    }

    #[test]
    fn a_burst_of_changes_needs_no_rest() {
        assert_eq!(rests(&[20; 10]), [0; 10]);
    }

    #[test]
    fn steady_work_is_held_to_its_share() {
        assert_eq!(rests(&[100; 5]), [0, 0, 800, 1900, 1900]);
    }

    #[test]
    fn rest_past_the_longest_is_not_owed_later() {
        assert_eq!(rests(&[60_000, 1]), [30_000, 19]);
    }

    #[test]
    fn waiting_is_not_charged() {
        // At this factor, 100 ms would use up the burst twice.
        let rest = Throttle::new(100, LONGEST).run(|| std::thread::sleep(Duration::from_millis(100)));
        assert_eq!(rest, Duration::ZERO);
    }
}
