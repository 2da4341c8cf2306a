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

use etherparse::{LaxSlicedPacket, TransportSlice};
use libc::{
    BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SKF_AD_OFF, SKF_AD_PKTTYPE, SKF_AD_PROTOCOL,
};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::{
    netlink::Netlink,
    node::{links, packet_socket},
};

/// The data of a tap's epoll event.
pub const TAP: u64 = 1;

/// More than the announcements that a device sends while it is being set up.
const PACKETS_OF_A_RUNNING_POD: u64 = 64;

const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);
const FIRST_EXCHANGE: Duration = Duration::from_secs(1);
/// The longest IP and TCP headers.
const HEADERS: usize = 120;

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
    keep(HEADERS as u32),
    keep(0),
];

/// How long after this packet from a pod to attach, at the latest. The device drops packets while its qdisc is added,
/// so that instant should be a quiet one.
fn delay_after(packet: &[u8]) -> Duration {
    match LaxSlicedPacket::from_ip(packet).map(|packet| packet.transport) {
        // Usually the answer to a readiness probe. A Service's traffic is about to follow.
        Ok(Some(TransportSlice::Tcp(tcp))) if tcp.syn() && tcp.ack() => Duration::ZERO,
        _ => FIRST_EXCHANGE,
    }
}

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
        let over = self.devices.extract_if(.., |index, wait| wait.until <= now || !new.contains(index));
        self.released.extend(over.map(|(index, _)| index));
        self.devices.keys().copied().collect()
    }

    /// Takes a packet from each tap that has one, and shortens that device's wait. Returns the devices whose wait
    /// such a packet has ended.
    pub fn read_taps(&mut self) -> Vec<u32> {
        let (mut packet, mut urgent) = ([0; HEADERS], Vec::new());
        for (&index, wait) in &mut self.devices {
            if let Some(Ok(length)) = wait.tap.as_mut().map(|tap| tap.read(&mut packet)) {
                let delay = delay_after(&packet[..length]);
                wait.until = wait.until.min(Instant::now() + delay);
                urgent.extend(delay.is_zero().then_some(index));
            }
        }
        urgent
    }

    /// Until the first of the waits ends.
    pub fn time_left(&self) -> Option<Duration> {
        self.devices.values().map(|wait| wait.until.saturating_duration_since(Instant::now())).min()
    }

    fn tap(&self, ifindex: u32) -> io::Result<Socket> {
        let tap = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        tap.attach_filter(&FROM_A_CONTAINER)?;
        packet_socket::bind(&tap, ifindex, libc::ETH_P_ALL as u16)?;
        self.wakeups.add(&tap, EpollEvent::new(EpollFlags::EPOLLIN, TAP))?;
        Ok(tap)
    }

    fn warn(&mut self, error: &io::Error) {
        if error.kind() == io::ErrorKind::PermissionDenied && !std::mem::replace(&mut self.has_warned, true) {
            let limit = self.limit;
            tracing::warn!("without the capability NET_RAW, each new pod's device waits {limit:?} for its programs");
        }
    }
}

#[cfg(test)]
mod tests {
    use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};

    use super::*;

    #[test]
    fn only_a_pod_that_accepts_a_connection_is_attached_at_once() {
        let families: [fn() -> PacketBuilderStep<IpHeaders>; 2] =
            [|| PacketBuilder::ipv4([1; 4], [2; 4], 64), || PacketBuilder::ipv6([1; 16], [2; 16], 64)];
        for ip in families {
            let tcp = || ip().tcp(8080, 40000, 1, 1000);
            let [mut accepts, mut opens, mut refuses, mut datagram] = <[Vec<u8>; 4]>::default();
            tcp().syn().ack(1).write(&mut accepts, &[]).unwrap();
            tcp().syn().write(&mut opens, &[]).unwrap();
            // No container need be running for this one, so the CNI may still be at work.
            tcp().rst().ack(1).write(&mut refuses, &[]).unwrap();
            ip().udp(40000, 53).write(&mut datagram, &[0xff; 32]).unwrap();

            assert_eq!(delay_after(&accepts), Duration::ZERO);
            for packet in [&opens[..], &refuses, &datagram, &accepts[..24], &[]] {
                assert_eq!(delay_after(packet), Duration::from_secs(1), "{packet:x?}");
            }
        }
    }
}
