//! Gives LoadBalancer Services their addresses, and announces those on the local network.
//!
//! | Part | Job |
//! |---|---|
//! | `follow`, `objects`, `cluster` | What the API server says, and what follows from it |
//! | `allocate`, `leader` | Which Service gets which address, and the one agent that writes it |
//! | `membership` | This node's Lease |
//! | `election`, `announcer`, `wire` | Which node answers for each address |

mod allocate;
mod announcer;
mod cluster;
mod driver;
mod election;
mod follow;
mod leader;
mod membership;
mod objects;
mod options;
mod ranges;
mod uplinks;
mod wire;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use driver::{Driver, Warning};
pub use options::Options;
pub use ranges::Pool;
use shunt_services::{Delta, ServiceName, Watcher};
use tokio::sync::mpsc;

use crate::datapath::State;

pub struct Handle {
    synced: mpsc::UnboundedSender<BTreeSet<ServiceName>>,
    warnings: mpsc::Receiver<Warning>,
}

impl Handle {
    /// Call it after the first sync, inside the runtime that the pool is to run on.
    pub fn start(options: Options, state: &State, watcher: &Watcher) -> Result<Self> {
        let access = watcher.api().context("the pool needs an API server")?;
        let ((synced, changes), (outbox, warnings)) = (mpsc::unbounded_channel(), mpsc::channel(256));
        tokio::spawn(Driver::new(options, state.clone(), watcher.view(), &access, outbox)?.run(changes));
        Ok(Self { synced, warnings })
    }

    pub fn synced(&self, delta: &Delta) {
        // The task ends only with the process.
        let _ = self.synced.send(delta.services.clone());
    }

    /// Posts the pool's warnings as Events.
    pub fn pass_on_warnings(&mut self, watcher: &Watcher) {
        while let Ok((service, reason, message)) = self.warnings.try_recv() {
            watcher.warn(&service, reason, message);
        }
    }
}
