//! End-to-end tests: real agents, a real API server and real packets. They need root.
//!
//! Each topic is a module with a `scenarios` function, and one line below.

use std::process::ExitCode;

use shunt_lab::{Source, run_scenarios};

mod packaging;
mod sockets;

fn main() -> ExitCode {
    let mut all = Vec::new();
    all.extend(packaging::scenarios());
    all.extend(sockets::scenarios());
    run_scenarios(Source::Api, all)
}
