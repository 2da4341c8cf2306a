//! Spreads the scenarios over several processes, each with a lab of its own. One lab spends half of its time waiting.

use std::{
    env,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, ExitCode, Stdio},
    thread,
};

use nix::sys::{prctl, signal::Signal};

const VARIABLE: &str = "LAB_SHARD";

/// The part of the scenarios that this process runs.
pub struct Shard {
    index: usize,
    count: usize,
}

impl Shard {
    /// `None` unless [`run_shards`] started this process.
    pub fn of_this_process() -> Option<Self> {
        let value = env::var(VARIABLE).ok()?;
        let parsed = value.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let (index, count) = parsed.unwrap_or_else(|| panic!("{VARIABLE} must be INDEX/COUNT, not {value:?}"));
        // No lab may outlive the run.
        prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
        Some(Self { index, count })
    }

    /// Neighbours with equal keys need the same lab, so a few at a time stay together.
    pub fn select<K: PartialEq, T>(&self, all: Vec<(K, T)>) -> Vec<T> {
        const TOGETHER: usize = 3;
        let mut loads = vec![0; self.count];
        let mut is_ours = Vec::new();
        for few in all
            .chunk_by(|one, next| one.0 == next.0)
            .flat_map(|alike| alike.chunks(TOGETHER.min(all.len() / self.count)))
        {
            let lightest = (0..self.count).min_by_key(|&shard| loads[shard]).unwrap_or_default();
            loads[lightest] += few.len();
            is_ours.extend(few.iter().map(|_| lightest == self.index));
        }
        all.into_iter().zip(is_ours).filter(|(_, is_ours)| *is_ours).map(|((_, item), _)| item).collect()
    }
}

/// Runs this program again, `count` times at once. It succeeds only if they all do.
pub fn run_shards(count: usize) -> ExitCode {
    let passed = thread::scope(|scope| {
        let shards: Vec<_> = (0..count).map(|index| scope.spawn(move || run_shard(index, count))).collect();
        shards.into_iter().all(|shard| shard.join().unwrap())
    });
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_shard(index: usize, count: usize) -> bool {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(env::args_os().skip(1)).env(VARIABLE, format!("{index}/{count}"));
    if let Some(logs) = env::var_os("LAB_LOGS") {
        command.env("LAB_LOGS", Path::new(&logs).join(format!("lab-{index}")));
    }
    let mut shard = command.stdout(Stdio::piped()).spawn().expect("cannot start a lab");
    // libtest prints a test's name long before its result, so only whole lines are passed on.
    for line in BufReader::new(shard.stdout.take().unwrap()).lines() {
        println!("{}", line.unwrap());
    }
    shard.wait().unwrap().success()
}
