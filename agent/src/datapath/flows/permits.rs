//! Readies the kernel's conntrack for the flows that take shortcuts, and then permits them to.
//!
//! Conntrack follows each TCP connection's window, and loses track once segments have gone round it. It would take the
//! next ones for invalid, so the agent marks the entry *liberal*, and has it forget what was acknowledged.
//!
//! An ACK that crosses the stack may give the entry a sequence number again. Conntrack then doubts the client's RST and
//! keeps the entry open, so that the port's next connection would get the same backend. So the agent closes it.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    path::Path,
    sync::{Arc, Weak, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use nix::{
    poll::{PollFd, PollFlags, poll},
    time::ClockId,
};
use shunt_common::{flow::Tuple, shortcut::Permit, wire::Proto};

use super::{
    kernel_flows::{KernelFlow, KernelFlows, TCP_ESTABLISHED},
    liberal,
};
use crate::{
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
    kernel: KernelFlows,
    /// To another thread, since a walk through the table must not delay an answer.
    loosened: Sender<Tuple>,
}

impl Permits {
    pub fn start(folder: &Path) -> Result<Self> {
        let (maps, alive) = (Maps::open(folder)?, Arc::new(()));
        let (requests, kernel, weak) = (maps.ring("permit_requests")?, KernelFlows::open()?, Arc::downgrade(&alive));
        let clerk = Clerk { requests, permits: maps.flows.permits, kernel, loosened: liberal::start()? };
        thread::Builder::new().name("permits".into()).spawn(move || clerk.run(&weak))?;
        Ok(Self { _alive: alive })
    }
}

/// On a busy machine, the clock would also count the time that the thread has waited.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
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
            && let Some(key) = self.requests.next().and_then(|item| bytemuck::try_pod_read_unaligned(&item).ok())
        {
            if key == Permit::notice_key(&key) {
                self.close(&key)?;
            // A SYN removes the permit, so that it is never given to the tuple's next connection.
            } else if let Some(permit) = self.permits.get(&key)? {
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
        if flow.is_loosened() {
            return Ok(true);
        }
        self.loosened.send(*client)?;
        Ok(self.kernel.loosen(&flow, None)?)
    }

    fn close(&self, notice: &Tuple) -> Result<()> {
        let is_left_open = |flow: &KernelFlow| flow.is_liberal() && flow.tcp_state == Some(TCP_ESTABLISHED);
        let is_port_reused = || self.permits.get(notice).map(|found| found.is_none());
        if let Some(flow) = self.kernel.find(notice)?.filter(is_left_open)
            && !is_port_reused()?
        {
            self.kernel.close(&flow, liberal::close_timeout())?;
            // Netlink cannot make a change depend on what was read, so this may have hit the next connection.
            if is_port_reused()?
                && let Some(next) = self.kernel.find(notice)?.filter(KernelFlow::is_closed_by_agent)
            {
                self.kernel.reopen(&next, liberal::established_timeout())?;
            }
        }
        Ok(())
    }
}
