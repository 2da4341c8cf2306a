//! What runs in the cluster's pods and on its nodes: a backend, and a client that the tests steer.

mod backend;
mod client;

use std::{env, fs, thread};

use anyhow::{Result, bail};
use shunt_cluster::protocol::INNER_PORT;
use shunt_lab::BACKEND_PORT;

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("pause") => loop {
            thread::park();
        },
        Some("node") => client::obey(client::listen()?),
        Some("pod") => {
            let (control, name) = (client::listen()?, fs::read_to_string("/proc/sys/kernel/hostname")?.leak().trim());
            backend::start(name, INNER_PORT)?;
            // Last, since a pod counts as ready once it listens here.
            backend::start(name, BACKEND_PORT)?;
            client::obey(control)
        }
        _ => bail!("usage: workload pause|node|pod"),
    }
}
