//! Waiting, at the pace of emulated processors.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

use shunt_lab::{Probe, without_a_failure};

/// How long anything that should happen may take. Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(600);

/// Tries until the attempt succeeds, and returns its value.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) if began.elapsed() > PATIENCE => panic!("waited in vain for {what}; last saw {last:?}"),
            Err(_) => thread::sleep(Duration::from_secs(2)),
        }
    }
}

/// Runs the probes before, during and after `disturbance`. None may fail.
#[track_caller]
pub fn under_traffic<T>(mut probes: Vec<Probe<'_>>, disturbance: impl FnOnce() -> T) -> T {
    // Without a pause, the probes would leave the kubelets no time.
    probes.push(Box::new(|| {
        thread::sleep(Duration::from_millis(400));
        Ok(())
    }));
    without_a_failure(probes, disturbance)
}
