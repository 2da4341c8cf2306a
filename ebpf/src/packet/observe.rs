//! Tells user space what became of a packet.

use aya_log_ebpf::macro_support::{Level, level_enabled};
use shunt_common::{
    AddrPort,
    flow::Path,
    health::Handshake,
    report::{Event, Reason},
    service::{MemberKey, PortId},
};

use super::{headers::Packet, skb::Skb, verdict::Verdict};
use crate::report;

#[inline(never)]
pub fn new_flow(skb: Skb, packet: &Packet, backend: &MemberKey, path: Path, event: &mut Event) {
    (event.tuple, event.backend, event.id) = (packet.tuple, backend.address, backend.id);
    (event.ifindex, event.path, event.reason) = (skb.ifindex(), path, Reason(0));
    (event.socket, event.is_sequel) = (0, 0);
    report::event(event);
}

#[inline(never)]
pub fn not_served(skb: Skb, packet: &Packet, service: PortId, reason: Reason, event: &mut Event) {
    (event.tuple, event.backend, event.id) = (packet.tuple, AddrPort::default(), service);
    (event.ifindex, event.path, event.reason) = (skb.ifindex(), Path::STACK, reason);
    (event.socket, event.is_sequel) = (0, 0);
    report::event(event);
}

/// `event` has the client's tuple.
#[inline(always)]
pub fn handshake(how: Handshake, event: &mut Event) {
    if how != Handshake::UNKNOWN && report::is_monitored() {
        (event.socket, event.is_sequel, event.handshake) = (0, 1, how);
        report::publish(event);
    }
}

/// Costs nothing unless the agent loads the programs with tracing on: the verifier removes it.
#[inline(always)]
pub fn trace(skb: Skb, packet: &Packet, verdict: Verdict, reason: Reason) {
    if level_enabled(Level::Info) {
        log(skb, packet, verdict, reason);
    }
}

#[inline(never)]
fn log(skb: Skb, packet: &Packet, verdict: Verdict, reason: Reason) {
    let tuple = &packet.tuple;
    aya_log_ebpf::info!(
        &skb.context(),
        "device {} side {} protocol {}: [{:i}]:{} > [{:i}]:{} flags {:x} verdict {} reason {}",
        skb.ifindex(),
        tuple.side.0,
        tuple.proto.0,
        bytemuck::cast::<_, [u8; 16]>(tuple.src),
        tuple.src_port.number(),
        bytemuck::cast::<_, [u8; 16]>(tuple.dst),
        tuple.dst_port.number(),
        packet.flags.bits(),
        verdict.0,
        reason.0,
    );
}
