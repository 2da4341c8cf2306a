//! Readies the kernel's conntrack for the flows that take shortcuts, and then permits them to.
//!
//! Conntrack follows each TCP connection's window, and loses track once segments have gone round it. It would take the
//! next ones for invalid, so the agent marks the entry *liberal*, and has it forget what was acknowledged.
//!
//! An ACK that crosses the stack may give the entry a sequence number again. Conntrack then doubts a real RST and keeps
//! the entry open, so that the port's next connection would get the same backend. So the agent closes it.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    path::Path,
    sync::{Arc, Weak, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, poll};
use shunt_common::{flow::Tuple, progress::Progress, shortcut::Permit, wire::Proto};

use super::{
    kernel_flows::{KernelFlow, KernelFlows, TCP_ESTABLISHED},
    liberal,
};
use crate::{
    cpu::cpu_time,
    datapath::kernel::{
        bpf::Map,
        maps::{self, Maps},
    },
    node::conntrack::setting,
};

/// Answering gets at most one part in this many of a CPU, after a burst of this length.
const REST_FACTOR: u32 = 10;
const BURST: Duration = Duration::from_millis(20);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Its threads end soon after it does.
pub struct Permits {
    _alive: Arc<()>,
}

struct Clerk {
    requests: RingBuf<MapData>,
    permits: Map<Tuple, Permit>,
    progress: Map<u32, Progress>,
    kernel: KernelFlows,
    /// To another thread, since a walk through the table must not delay an answer.
    followed: Sender<Tuple>,
}

impl Permits {
    pub fn start(folder: &Path) -> Result<Self> {
        let (maps, alive) = (Maps::open(folder)?, Arc::new(()));
        let (requests, kernel, weak) = (maps.ring("permit_requests")?, KernelFlows::open()?, Arc::downgrade(&alive));
        let followed = liberal::start(Map::open(&folder.join("progress"))?)?;
        let clerk = Clerk { requests, permits: maps.flows.permits, progress: maps.flows.progress, kernel, followed };
        thread::Builder::new().name("permits".into()).spawn(move || clerk.run(&weak))?;
        Ok(Self { _alive: alive })
    }
}

impl Clerk {
    fn run(mut self, alive: &Weak<()>) {
        let mut rest_owed_until = Instant::now();
        while alive.strong_count() > 0 {
            let (began, used) = (Instant::now(), cpu_time());
            if let Err(error) = self.answer_all() {
                tracing::warn!("cannot permit flows to take shortcuts: {error:#}");
                thread::sleep(PAUSE_AFTER_ERROR);
            }
            rest_owed_until = rest_owed_until.max(began) + REST_FACTOR * cpu_time().saturating_sub(used);
            thread::sleep(rest_owed_until.saturating_duration_since(Instant::now() + REST_FACTOR * BURST));
            // SAFETY: the ring outlives the call.
            let ring = unsafe { BorrowedFd::borrow_raw(self.requests.as_raw_fd()) };
            let _ = poll(&mut [PollFd::new(ring, PollFlags::POLLIN)], u16::MAX);
        }
    }

    fn answer_all(&mut self) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < BURST
            && let Some(key) =
                self.requests.next().and_then(|item| bytemuck::try_pod_read_unaligned::<Tuple>(&item).ok())
        {
            let progress = if key.proto == Proto::TCP { liberal::progress_of(&self.progress, &key)? } else { None };
            if let Some(progress) = progress.filter(|progress| progress.reset_at != 0) {
                self.close(&progress)?;
                continue;
            }
            if progress.is_some() {
                self.followed.send(key)?;
            }
            if let Some(permit) = self.permits.get(&key)? {
                let until = if self.prepare(&key)? { maps::now().wrapping_add(Permit::TERM) } else { 0 };
                self.permits.replace(&key, &Permit { until, ..permit })?;
            }
        }
        Ok(())
    }

    /// Returns whether the flow may take shortcuts.
    fn prepare(&self, client: &Tuple) -> Result<bool> {
        let Some(flow) = self.kernel.find(client)?.filter(|flow| flow.is_answered && !flow.has_helper) else {
            return Ok(false);
        };
        if client.proto != Proto::TCP {
            return Ok(true);
        }
        // Once it is liberal, an entry whose peer vanishes stays as long as an idle one. Those must never fill the table.
        let has_room = || setting("count").zip(setting("max")).is_some_and(|(count, most)| count <= most / 2);
        if flow.tcp_state != Some(TCP_ESTABLISHED) || !(flow.is_liberal() || has_room()) {
            return Ok(false);
        }
        Ok(flow.is_loosened() || self.kernel.loosen(&flow, None)?)
    }

    fn close(&self, reset: &Progress) -> Result<()> {
        // The tuple's next SYN removes the record.
        let is_reused = |tuple| {
            let found = liberal::progress_of(&self.progress, tuple);
            found.map(|found| found.is_none_or(|progress| progress.reset_at != reset.reset_at))
        };
        if let Some(flow) = self.kernel.find(&reset.tuple)?.filter(|flow| flow.is_liberal() && flow.is_open())
            && !is_reused(&reset.tuple)?
        {
            self.kernel.close(&flow, liberal::close_timeout())?;
            // Netlink cannot make a change depend on what was read, so this may have hit the next connection.
            if is_reused(&reset.tuple)?
                && let Some(next) = self.kernel.find(&reset.tuple)?.filter(KernelFlow::is_closed_by_agent)
            {
                self.kernel.reopen(&next, liberal::established_timeout())?;
            }
        }
        for direction in [&reset.other, &reset.tuple] {
            if !is_reused(direction)? {
                self.progress.delete(&direction.digest())?;
            }
        }
        Ok(())
    }
}
