//! Before Linux 6.6, keeps a new pod's device free of shunt's qdisc until the CNI is done with it.
//!
//! The bandwidth plugin fails a pod whose device has a `clsact` qdisc already. A pod's containers start only after the
//! last plugin has run, so the pod's first packet shows that it is safe to attach.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
    sync::Arc,
    time::{Duration, Instant},
};

use libc::{
    BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SKF_AD_OFF, SKF_AD_PKTTYPE, SKF_AD_PROTOCOL,
};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::{
    netlink::Netlink,
    node::{links, packet_socket},
};

/// More than the announcements that a device sends while it is being set up.
const PACKETS_OF_A_RUNNING_POD: u64 = 64;

const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);
/// Adding a qdisc makes a device drop packets for an instant, which must not be the one of the pod's first exchange.
const AFTER_FIRST_PACKET: Duration = Duration::from_secs(1);

const fn load(size: u32, offset: i32) -> SockFilter {
    SockFilter::new((BPF_LD | size | BPF_ABS) as u16, 0, 0, offset.cast_unsigned())
}

const fn skip_if(value: i32, if_equal: u8, if_not: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | BPF_JEQ | BPF_K) as u16, if_equal, if_not, value.cast_unsigned())
}

const fn keep(bytes: u32) -> SockFilter {
    SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, bytes)
}

/// Keeps the unicast TCP, UDP and SCTP that arrives.
const FROM_A_CONTAINER: [SockFilter; 14] = [
    load(BPF_W, SKF_AD_OFF + SKF_AD_PKTTYPE),
    skip_if(libc::PACKET_HOST as i32, 1, 0),
    skip_if(libc::PACKET_OTHERHOST as i32, 0, 10),
    load(BPF_W, SKF_AD_OFF + SKF_AD_PROTOCOL),
    skip_if(libc::ETH_P_IP, 0, 2),
    load(BPF_B, 9),
    skip_if(0, 2, 2),
    skip_if(libc::ETH_P_IPV6, 0, 5),
    load(BPF_B, 6),
    skip_if(libc::IPPROTO_TCP, 2, 0),
    skip_if(libc::IPPROTO_UDP, 1, 0),
    skip_if(libc::IPPROTO_SCTP, 0, 1),
    keep(1),
    keep(0),
];

struct Wait {
    until: Instant,
    tap: Option<Socket>,
}

pub struct Waiting {
    limit: Duration,
    /// Becomes readable when a tap does.
    wakeups: Arc<Epoll>,
    devices: BTreeMap<u32, Wait>,
    released: BTreeSet<u32>,
    has_warned: bool,
}

impl Waiting {
    pub fn new(limit: Duration, wakeups: Arc<Epoll>) -> Self {
        let (devices, released) = Default::default();
        Self { limit, wakeups, devices, released, has_warned: false }
    }

    /// Which of these pod devices, which have no programs yet, must stay that way for now.
    pub fn hold(&mut self, netlink: &Netlink, new: &BTreeSet<u32>) -> BTreeSet<u32> {
        self.released.retain(|index| new.contains(index));
        for &index in new {
            if self.devices.contains_key(&index) || self.released.contains(&index) {
                continue;
            }
            if self.limit.is_zero() || links::packets_received(netlink, index) >= Some(PACKETS_OF_A_RUNNING_POD) {
                self.released.insert(index);
            } else {
                let tap = self.tap(index).inspect_err(|error| self.warn(error)).ok();
                self.devices.insert(index, Wait { until: Instant::now() + self.limit.min(LONGEST_WAIT), tap });
            }
        }
        let now = Instant::now();
        for wait in self.devices.values_mut() {
            if wait.tap.take_if(|tap| tap.read(&mut [0]).is_ok()).is_some() {
                wait.until = wait.until.min(now + AFTER_FIRST_PACKET);
            }
        }
        let over = self.devices.extract_if(.., |index, wait| wait.until <= now || !new.contains(index));
        self.released.extend(over.map(|(index, _)| index));
        self.devices.keys().copied().collect()
    }

    /// Until the first of the waits ends.
    pub fn time_left(&self) -> Option<Duration> {
        self.devices.values().map(|wait| wait.until.saturating_duration_since(Instant::now())).min()
    }

    fn tap(&self, ifindex: u32) -> io::Result<Socket> {
        let tap = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        tap.attach_filter(&FROM_A_CONTAINER)?;
        packet_socket::bind(&tap, ifindex, libc::ETH_P_ALL as u16)?;
        self.wakeups.add(&tap, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(tap)
    }

    fn warn(&mut self, error: &io::Error) {
        if error.kind() == io::ErrorKind::PermissionDenied && !std::mem::replace(&mut self.has_warned, true) {
            let limit = self.limit;
            tracing::warn!("without the capability NET_RAW, each new pod's device waits {limit:?} for its programs");
        }
    }
}
