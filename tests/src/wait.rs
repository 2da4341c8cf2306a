//! Waiting by condition, and watching traffic while something else happens.

use std::{
    fmt::Debug,
    io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

/// How long anything that should happen may take. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Tries until the attempt succeeds, and returns its value.
#[track_caller]
pub fn wait_for<T, E: Debug>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    wait_within(PATIENCE, what, attempt)
}

#[track_caller]
pub(crate) fn wait_within<T, E: Debug>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) if began.elapsed() > limit => panic!("waited {limit:?} in vain for {what}; last saw {last:?}"),
            Err(_) => thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(250))),
        }
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_eq(what, true, &mut condition);
}

/// Waits until `look` gives the wanted value.
#[track_caller]
pub fn wait_eq<T: PartialEq<W> + Debug, W: Debug>(what: &str, want: W, mut look: impl FnMut() -> T) {
    wait_for(&format!("{what} to be {want:?}"), || match look() {
        seen if seen == want => Ok(()),
        seen => Err(seen),
    });
}

/// One small exchange that must always work.
pub type Probe<'a> = Box<dyn FnMut() -> io::Result<()> + Send + 'a>;

/// Runs the probes round after round: before, during and after `disturbance`. None may fail.
#[track_caller]
pub fn without_a_failure<T>(mut probes: Vec<Probe<'_>>, disturbance: impl FnOnce() -> T) -> T {
    let mut round = move || probes.iter_mut().try_for_each(|probe| probe());
    round().expect("a probe failed before the disturbance");
    let (over, began) = (AtomicBool::new(false), Instant::now());
    let mut round = move || round().map_err(|error| format!("after {:.1?}, {error}", began.elapsed()));
    let (outcome, traffic) = thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                round()?;
                thread::sleep(Duration::from_millis(5));
            }
            round()
        });
        let outcome = catch_unwind(AssertUnwindSafe(disturbance));
        over.store(true, Ordering::Relaxed);
        (outcome, traffic.join())
    });
    let value = outcome.unwrap_or_else(|panic| resume_unwind(panic));
    traffic.unwrap_or_else(|panic| resume_unwind(panic)).expect("a probe failed during the disturbance");
    value
}
