//! What the commands that wait have in common.

use std::{
    io::{self, Write},
    thread,
};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, raise};

/// Prints progress, which is a courtesy: a closed pipe must not end a wait.
pub fn say(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// The first process of a container gets only the signals that it asks for.
pub fn wait_for_termination() -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    tracing::info!("the node is clean; waiting to be stopped");
    signals.wait()?;
    Ok(())
}

/// Ends the process, as a hang-up would, once its standard input closes.
pub fn exit_with_stdin() {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = raise(Signal::SIGHUP);
    });
}
