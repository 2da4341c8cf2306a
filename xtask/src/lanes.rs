//! Runs two lists of stages side by side.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};

use crate::shell;

/// Each stage's name, and the command that runs it.
pub type Lane = Vec<(&'static str, Command)>;

/// Runs every stage, even after a failure. What the second lane prints is shown when the first has ended.
pub fn run(shown: Lane, hidden: Lane) -> Result<()> {
    let log = shell::target_dir().join("second-lane.log");
    let file = File::create(&log)?;
    if !hidden.is_empty() {
        let names = Vec::from_iter(hidden.iter().map(|(name, _)| *name));
        shell::step(format!("Running these in the background, into {}: {}", log.display(), names.join(", ")));
    }
    let outcomes = thread::scope(|scope| {
        let background = scope.spawn(|| in_turn(hidden, Some(&file)));
        [in_turn(shown, None), background.join().expect("a lane does not panic")]
    });
    show(&log)?;
    let mut failed = Vec::new();
    for outcome in outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten() {
        shell::step(format!(
            "{}: {} in {} s",
            outcome.name,
            if outcome.has_passed { "passed" } else { "FAILED" },
            outcome.seconds
        ));
        failed.extend((!outcome.has_passed).then_some(outcome.name));
    }
    ensure!(failed.is_empty(), "these stages failed: {}", failed.join(", "));
    Ok(())
}

struct Outcome {
    name: &'static str,
    has_passed: bool,
    seconds: u64,
}

fn in_turn(lane: Lane, log: Option<&File>) -> Result<Vec<Outcome>> {
    let run = |(name, mut command): (&'static str, Command)| {
        if let Some(log) = log {
            command.stdout(log.try_clone()?).stderr(log.try_clone()?);
        }
        let (began, has_passed) = (Instant::now(), command.status()?.success());
        Ok(Outcome { name, has_passed, seconds: began.elapsed().as_secs() })
    };
    lane.into_iter().map(run).collect()
}

fn show(log: &Path) -> Result<()> {
    print!("{}", String::from_utf8_lossy(&fs::read(log)?));
    Ok(())
}
