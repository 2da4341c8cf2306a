//! What runs in the cluster's pods and on its nodes: a backend, and a client that the tests steer.

mod backend;
mod client;

use std::{env, fs, thread};

use anyhow::{Result, bail};

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("pause") => loop {
            thread::park();
        },
        Some("node") => client::obey(client::listen()?),
        Some("pod") => {
            // First, since a pod counts as ready once its backend listens.
            let control = client::listen()?;
            backend::start(fs::read_to_string("/proc/sys/kernel/hostname")?.leak().trim())?;
            client::obey(control)
        }
        _ => bail!("usage: workload pause|node|pod"),
    }
}
