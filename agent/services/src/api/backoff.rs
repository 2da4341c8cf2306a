//! When to ask again after a failure. Thousands of nodes share one API server, so the figures are client-go's.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep_until};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Jitter makes each pause up to twice as long.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(800))
    .with_factor(2.0)
    .with_max_delay(LONGEST_PAUSE)
    .with_jitter()
    .without_max_times();
/// After this long without a pause, the next is short again. One success is not enough, as a server may be flapping.
const RESET_AFTER: Duration = Duration::from_secs(120);
/// So that no mistaken header stops a node for good.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);

/// The pace of one series of requests.
pub struct Backoff {
    pauses: ExponentialBackoff,
    paused_until: Instant,
    /// For each server, the end of its last `Retry-After`.
    busy_until: Vec<Instant>,
    /// Since the last pause or success.
    failures: usize,
    /// No pause runs past this moment.
    last_chance: Option<Instant>,
}

impl Backoff {
    pub fn new(servers: usize) -> Self {
        let now = Instant::now();
        let busy_until = vec![now; servers];
        Self { pauses: PAUSES.build(), paused_until: now, busy_until, failures: 0, last_chance: None }
    }

    /// Makes sure of an attempt at this moment, for a caller that will soon give up.
    pub fn set_last_chance(&mut self, moment: Option<Instant>) {
        self.last_chance = moment;
    }

    /// Waits until `server` may be asked.
    pub async fn wait(&self, server: usize) {
        let until = self.paused_until.max(self.busy_until[server]);
        // A timer would round up to its next tick.
        if until > Instant::now() {
            sleep_until(until).await;
        }
    }

    pub fn succeeded(&mut self) {
        self.failures = 0;
    }

    /// Each server gets one try at once, and then a pause begins. Tells whether it did.
    pub fn failed(&mut self, server: usize, retry_after: Duration) -> bool {
        self.busy_until[server] = Instant::now() + retry_after.min(LONGEST_RETRY_AFTER);
        self.failures += 1;
        let all_failed = self.failures >= self.busy_until.len();
        if all_failed {
            self.pause();
        }
        all_failed
    }

    pub fn pause(&mut self) {
        let now = Instant::now();
        if now >= self.paused_until + RESET_AFTER {
            self.pauses = PAUSES.build();
        }
        let until = now + self.pauses.next().unwrap_or(LONGEST_PAUSE);
        self.paused_until = self.last_chance.filter(|&moment| moment > now).map_or(until, |moment| moment.min(until));
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    /// Fails at one server, and returns the seconds until `next` may be asked.
    async fn fail(backoff: &mut Backoff, server: usize, retry_after: u64, next: usize) -> f32 {
        let began = Instant::now();
        backoff.failed(server, Duration::from_secs(retry_after));
        backoff.wait(next).await;
        began.elapsed().as_secs_f32()
    }

    #[track_caller]
    fn assert_jittered(seconds: f32, least: f32) {
        assert!((least - 0.01..2.0 * least + 0.01).contains(&seconds), "{seconds} s for a pause of {least} s");
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_a_limit_and_start_over_only_after_a_quiet_time() {
        let mut backoff = Backoff::new(1);
        for least in [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30.0, 30.0] {
            assert_jittered(fail(&mut backoff, 0, 0, 0).await, least);
        }
        backoff.succeeded();
        sleep(RESET_AFTER / 2).await;
        assert_jittered(fail(&mut backoff, 0, 0, 0).await, 30.0);
        sleep(RESET_AFTER).await;
        assert_jittered(fail(&mut backoff, 0, 0, 0).await, 0.8);
    }

    #[tokio::test(start_paused = true)]
    async fn another_server_is_tried_at_once_and_a_busy_one_when_it_asked() {
        let mut backoff = Backoff::new(2);
        assert_eq!(fail(&mut backoff, 0, 10, 1).await, 0.0);
        assert_eq!(fail(&mut backoff, 1, 0, 0).await, 10.0);
        assert_eq!(fail(&mut backoff, 0, u64::MAX, 0).await, 300.0);
    }

    #[tokio::test(start_paused = true)]
    async fn one_pause_is_cut_short_for_the_last_chance() {
        let mut backoff = Backoff::new(1);
        backoff.set_last_chance(Some(Instant::now() + Duration::from_millis(500)));
        assert_eq!(fail(&mut backoff, 0, 0, 0).await, 0.5);
        assert_jittered(fail(&mut backoff, 0, 0, 0).await, 1.6);
    }
}
