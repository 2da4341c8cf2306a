//! The programs' half of failover: which backends a new flow keeps away from. `docs/failover.md` has the rules.
//!
//! Traffic can do only two things. A client that fails at a backend avoids it for a while, which is nobody else's
//! concern; and it raises a [`Suspicion`]. Only the agent ejects, after its own probes have failed. An [`Ejection`]
//! lapses unless the agent renews it, so nothing stays ejected while the agent is down.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::{Addr, AddrPort, Port},
    hash,
    health::ClientId,
    service::{Algorithm, Frontend, FrontendFlags, MemberKey},
    time::{self, Ticks, seconds},
    wire::Proto,
};

pub const MOST_EJECTED: u32 = 2048;
/// Pairs of a client and a backend. Beyond that, the oldest are forgotten.
pub const MOST_AVOIDED: u32 = 4096;
/// How long a client keeps away from a backend at which it has failed.
pub const AVOIDANCE: Ticks = seconds(5);
/// How long a failed probe keeps a backend ejected.
pub const LEASE_SECONDS: u32 = 15;

/// A backend that some flow has found unresponsive.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Suspicion {
    pub backend: AddrPort,
    /// Non-zero for UDP, of which a probe can only tell whether the address is alive.
    pub is_for_datagrams: u64,
}

/// The key of an [`Ejection`]: a TCP port; or with port 0, all of an address.
pub type Target = AddrPort;

#[inline(always)]
pub const fn whole(addr: Addr) -> Target {
    AddrPort::new(addr, Port(0))
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Ejection {
    pub until: Ticks,
    /// Non-zero once it has been dead for several seconds.
    pub is_lasting: u16,
    /// The port to probe.
    pub port: Port,
}

/// What the agent's probes have found.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conviction {
    None,
    Recent,
    Lasting,
}

impl Ejection {
    #[inline(always)]
    pub const fn conviction(&self, now: Ticks) -> Conviction {
        match self.is_lasting {
            _ if !time::is_pending(self.until, now, 2 * seconds(LEASE_SECONDS)) => Conviction::None,
            0 => Conviction::Recent,
            _ => Conviction::Lasting,
        }
    }
}

/// `of_target` reads the `ejected` map.
#[inline(always)]
pub fn conviction(backend: &AddrPort, proto: Proto, of_target: impl Fn(&Target) -> Conviction) -> Conviction {
    let of_address = of_target(&whole(backend.addr));
    if proto == Proto::TCP { of_address.max(of_target(backend)) } else { of_address }
}

/// The key of the `avoided` map, whose value is the time of the failure.
#[inline(always)]
pub const fn avoidance_key(client: ClientId, backend: &MemberKey) -> u64 {
    (client as u64) << 32 | hash::endpoint(&backend.address.addr, backend.address.port, backend.id) as u64
}

/// What holds a flow to the backend that was drawn for it.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tie {
    None,
    /// Other nodes must be able to find the same backend, so one client's experience has no say.
    Hash,
    /// The client has a session there.
    Session,
}

impl Tie {
    /// For a flow that already has its backend.
    #[inline(always)]
    pub fn of_open_flow(frontend: &Frontend) -> Self {
        if frontend.is_sticky() { Self::Session } else { Self::Hash }
    }

    /// For a backend that the algorithm has drawn. A socket has no port yet when it connects.
    #[inline(always)]
    pub fn of_draw(frontend: &Frontend, has_port: bool) -> Self {
        match frontend.algorithm {
            Algorithm::MAGLEV | Algorithm::SOURCE_HASH if frontend.is_sticky() => Self::Session,
            Algorithm::MAGLEV if has_port => Self::Hash,
            _ => Self::None,
        }
    }
}

/// A flow gets the first backend of the best rank that its Service has.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Fit,
    /// Least-connections must not prefer it for its low load.
    Doubted,
    Avoided,
    Ejected,
    /// There is no backend yet.
    Nothing,
}

#[inline(always)]
pub fn rank(tie: Tie, conviction: Conviction, is_avoided: impl FnOnce() -> bool) -> Rank {
    if conviction >= if tie == Tie::Session { Conviction::Lasting } else { Conviction::Recent } {
        Rank::Ejected
    } else if tie == Tie::None && is_avoided() {
        Rank::Avoided
    } else {
        Rank::Fit
    }
}

/// Whether an unanswered connection or a UDP flow should leave a backend with this conviction.
#[inline(always)]
pub fn must_leave(frontend: &Frontend, conviction: Conviction) -> bool {
    frontend.has(FrontendFlags::FAILOVER) && rank(Tie::of_open_flow(frontend), conviction, || false) == Rank::Ejected
}
