//! Removes a flow from the kernel's conntrack when its backend does not answer, which the programs cannot do.

use std::{os::fd::AsFd, thread};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use shunt_common::recent::Unanswered;

use super::kernel_flows::KernelFlows;
use crate::datapath::kernel::maps::Maps;

/// Its thread lasts as long as the agent.
pub fn start(maps: &Maps) -> Result<()> {
    let (mut ring, kernel) = (maps.ring("unanswered")?, KernelFlows::open()?);
    thread::Builder::new().name("unanswered".into()).spawn(move || {
        loop {
            while let Some(item) = ring.next() {
                if let Ok(flow) = bytemuck::try_pod_read_unaligned::<Unanswered>(&item)
                    && let Err(error) = kernel.remove_unanswered(&flow)
                {
                    tracing::warn!("cannot move an unanswered flow to another backend: {error}");
                }
            }
            // After any outcome, it is right to look again.
            let _ = poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], None::<u8>);
        }
    })?;
    Ok(())
}
