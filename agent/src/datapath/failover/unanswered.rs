//! Removes a connection from the kernel's conntrack when its backend is ejected and has not answered its SYN. The
//! programs cannot do that, and until it is done each SYN goes the way of the first.

use std::{
    collections::VecDeque,
    io,
    time::{Duration, Instant},
};

use shunt_common::{AddrPort, recent::Unanswered};

use crate::datapath::flows::kernel_flows::KernelFlows;

/// Beyond this many, a connection waits for its next SYN.
const MOST_WAITING: usize = 1024;
/// A trial is over by then.
const LONGEST_WAIT: Duration = Duration::from_secs(4);
/// How many are looked up at a time, so that a flood of SYNs costs a bounded share of a CPU.
const MOST_AT_ONCE: usize = 64;

pub struct UnansweredFlows {
    kernel: KernelFlows,
    /// Each with when it repeated its SYN, and its backend once that has been looked up.
    flows: VecDeque<(Unanswered, Instant, Option<AddrPort>)>,
}

impl UnansweredFlows {
    pub fn open() -> io::Result<Self> {
        Ok(Self { kernel: KernelFlows::open()?, flows: VecDeque::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    pub fn add(&mut self, flow: Unanswered, now: Instant) {
        if self.flows.len() < MOST_WAITING {
            self.flows.push_back((flow, now, None));
        }
    }

    /// `is_ejected` is `None` while nothing is.
    pub fn release(&mut self, is_ejected: Option<impl Fn(&AddrPort) -> bool>, now: Instant) -> io::Result<()> {
        self.flows.retain(|(_, since, _)| now - *since < LONGEST_WAIT);
        let Some(is_ejected) = is_ejected else { return Ok(()) };
        for _ in 0..MOST_AT_ONCE {
            let next = self.flows.iter().position(|(.., backend)| backend.as_ref().is_none_or(&is_ejected));
            let Some((flow, since, _)) = next.and_then(|at| self.flows.remove(at)) else { break };
            match self.kernel.awaited_backend(&flow)? {
                Some(backend) if is_ejected(&backend) => self.kernel.delete(&flow, 0)?,
                Some(backend) => self.flows.push_back((flow, since, Some(backend))),
                None => {}
            }
        }
        Ok(())
    }
}
