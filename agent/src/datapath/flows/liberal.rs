//! Keeps the kernel's conntrack from forgetting a TCP connection whose segments it no longer follows.
//!
//! A *liberal* entry keeps what it last knew. That may be "some data is unacknowledged", for which an idle connection is
//! forgotten in five minutes, or a sequence number by which a RST looks old. So the agent clears those a second after it
//! has loosened an entry.
//!
//! A closed window or a repeated segment gives the same short timeout, and netlink cannot clear that. So the agent also
//! walks the table, well within that time, and gives such entries their full timeout.

use std::{
    collections::{HashSet, VecDeque},
    io,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use shunt_common::{flow::Tuple, progress::Progress};

use super::kernel_flows::{KernelFlow, KernelFlows, TCP_CLOSE_WAIT, TCP_ESTABLISHED};
use crate::{datapath::kernel::bpf::Map, node::conntrack::setting};

/// By then conntrack has lost track of a connection, or never will.
const FOLLOW_UP: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(500);

/// Takes the client's tuple of each connection that the programs have reported. The thread ends with the sender.
pub fn start(progress: Map<u32, Progress>) -> Result<Sender<Tuple>> {
    let ((sender, reported), (follow_ups, unmended_since, expiring)) = (mpsc::channel(), Default::default());
    let mender = Mender { kernel: KernelFlows::open()?, progress, follow_ups, unmended_since, expiring };
    thread::Builder::new().name("liberal".into()).spawn(move || mender.run(&reported))?;
    Ok(sender)
}

pub fn progress_of(records: &Map<u32, Progress>, tuple: &Tuple) -> io::Result<Option<Progress>> {
    Ok(records.get(&tuple.digest())?.filter(|progress| progress.tuple == *tuple))
}

struct Mender {
    kernel: KernelFlows,
    progress: Map<u32, Progress>,
    /// The connections that have been reported lately, each with when it is looked at again.
    follow_ups: VecDeque<(Instant, Tuple)>,
    /// Since when no walk has looked at all entries. `None` while none is liberal or followed.
    unmended_since: Option<Instant>,
    /// Those that have been idle for nearly their whole time, and so are meant to go.
    expiring: HashSet<Tuple>,
}

fn timeout(name: &str, usual: u32) -> u32 {
    setting(&format!("tcp_timeout_{name}")).unwrap_or(usual)
}

pub fn close_timeout() -> u32 {
    timeout("close", 10)
}

pub fn established_timeout() -> u32 {
    timeout("established", 432_000)
}

/// In seconds.
struct Timeouts {
    /// After a RST.
    close: u32,
    /// The least and the most for a connection that seems to be in trouble.
    troubled: [u32; 2],
    established: u32,
    close_wait: u32,
}

impl Timeouts {
    fn read() -> Self {
        let (unacknowledged, repeating) = (timeout("unacknowledged", 300), timeout("max_retrans", 300));
        Self {
            close: close_timeout(),
            troubled: [unacknowledged.min(repeating), unacknowledged.max(repeating)],
            established: established_timeout(),
            close_wait: timeout("close_wait", 60),
        }
    }

    /// Between two walks.
    fn pause(&self) -> u32 {
        (self.troubled[0].saturating_sub(self.close) / 3).max(1)
    }

    /// With fewer seconds left than this, an idle entry could reach a short timeout unseen.
    fn nearly_short(&self) -> u32 {
        self.troubled[1].saturating_add(3 * self.pause())
    }

    /// What an open connection with a short timeout should have.
    fn renewed(&self, flow: &KernelFlow) -> Option<u32> {
        let full = match flow.tcp_state? {
            TCP_ESTABLISHED => self.established,
            TCP_CLOSE_WAIT => self.close_wait,
            _ => return None,
        };
        let is_short = flow.seconds_left > self.close && flow.seconds_left <= self.troubled[1];
        (is_short && full > self.nearly_short()).then_some(full)
    }
}

impl Mender {
    fn run(mut self, reported: &Receiver<Tuple>) {
        // An earlier agent may have left entries to mend.
        let (mut next_tick, mut is_first) = (Instant::now() + TICK, true);
        loop {
            let is_idle = !is_first && self.unmended_since.is_none();
            let patience = if is_idle { Duration::MAX } else { next_tick.saturating_duration_since(Instant::now()) };
            match reported.recv_timeout(patience) {
                Ok(client) => {
                    self.unmended_since.get_or_insert_with(Instant::now);
                    self.follow_ups.push_back((Instant::now() + FOLLOW_UP, client));
                }
                Err(RecvTimeoutError::Timeout) => {
                    if let Err(error) = self.tend(std::mem::take(&mut is_first)) {
                        tracing::warn!("cannot tend the flows that take shortcuts: {error:#}");
                    }
                    next_tick = Instant::now() + TICK;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn tend(&mut self, must_walk: bool) -> Result<()> {
        let (timeouts, now) = (Timeouts::read(), Instant::now());
        while let Some((_, client)) = self.follow_ups.pop_front_if(|(due, _)| *due <= now) {
            if let Some(flow) = self.kernel.find(&client)?.filter(KernelFlow::is_liberal) {
                self.mend(&flow, timeouts.renewed(&flow))?;
            }
        }
        if !must_walk && self.unmended_since.is_none_or(|since| (now - since).as_secs() < timeouts.pause().into()) {
            return Ok(());
        }
        let mut liberal = Vec::new();
        self.unmended_since = Some(now);
        self.kernel.visit_tcp(|flow| liberal.extend((flow.is_liberal() && flow.is_open()).then_some(flow)))?;
        let was_expiring = std::mem::take(&mut self.expiring);
        for flow in &liberal {
            let is_above_short = flow.seconds_left > timeouts.troubled[1];
            if flow.seconds_left <= timeouts.nearly_short() && (is_above_short || was_expiring.contains(&flow.original))
            {
                self.expiring.insert(flow.original);
            } else {
                self.mend(flow, timeouts.renewed(flow))?;
            }
        }
        let is_any_left = self.forget_vanished(&liberal)? || !liberal.is_empty() || !self.follow_ups.is_empty();
        self.unmended_since = is_any_left.then_some(now);
        Ok(())
    }

    /// Removes the records of the connections whose entries have expired. Returns whether any record is left.
    fn forget_vanished(&self, open: &[KernelFlow]) -> Result<bool> {
        let (open, mut is_any_left) = (HashSet::<Tuple>::from_iter(open.iter().map(|flow| flow.original)), false);
        for (key, progress) in self.progress.entries()? {
            if open.contains(progress.client()) || self.kernel.find(progress.client())?.is_some() {
                is_any_left = true;
            } else {
                self.progress.delete(&key)?;
            }
        }
        Ok(is_any_left)
    }

    fn mend(&self, flow: &KernelFlow, seconds_left: Option<u32>) -> Result<()> {
        if seconds_left.is_some() || !flow.is_loosened() {
            self.kernel.loosen(flow, seconds_left)?;
        }
        Ok(())
    }
}
