//! Includes the table of the agent's own benchmark, agent/benches/paths.rs.

use std::{env, process::Command};

use shunt_lab::Ran;

use crate::run::Run;

pub fn measure(run: &Run) {
    let program = env::var_os("SHUNT_PATHS_BENCH").expect("SHUNT_PATHS_BENCH, which xtask sets if the program builds");
    // The argument that `cargo bench` gives.
    let table = Ran::of(Command::new(program).arg("--bench")).success();
    assert!(table.contains('|'), "it printed no table: {table:?}");
    run.update(|report| report.paths = Some(table));
}
