//! `cargo xtask`: builds, tests and packages shunt.

mod build;
mod setup;
mod shell;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask", about = "Builds, tests and packages shunt")]
enum Task {
    /// Install whatever the build and the tests lack
    Setup,
    /// Build the agent, with its bytecode inside
    Build {
        /// Optimise, and leave target/release/shunt
        #[arg(long)]
        release: bool,
    },
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Setup => setup::ensure(setup::Need::ALL),
        Task::Build { release } => build::agent(release).map(|binary| println!("{}", binary.display())),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
