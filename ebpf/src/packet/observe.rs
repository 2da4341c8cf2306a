//! Tells user space what became of a packet.

use aya_log_ebpf::macro_support::{Level, level_enabled};
use shunt_common::{
    AddrPort,
    flow::{Path, Rule},
    health::Handshake,
    report::{Event, Reason},
    service::PortId,
};

use super::{headers::Packet, skb::Skb, verdict::Verdict};
use crate::{
    maps::{Table, UNBOUND},
    report,
};

#[inline(never)]
pub fn new_flow(skb: Skb, packet: &Packet, rule: &Rule, service: PortId, event: &mut Event) {
    (event.tuple, event.backend, event.id) = (packet.tuple, rule.backend(), service);
    (event.ifindex, event.path, event.reason) = (skb.ifindex(), rule.path, Reason(0));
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
    if report::is_monitored() {
        (event.socket, event.is_sequel, event.handshake) = (0, 1, how);
        report::publish(event);
    }
}

/// A socket hook sees a UDP socket before it has an address. Its first packet shows that.
#[inline(always)]
pub fn socket_address(skb: Skb, packet: &Packet, event: &mut Event) {
    event.socket = skb.socket_cookie();
    if report::is_monitored() && UNBOUND.find(&event.socket).is_some() && UNBOUND.delete(&event.socket) {
        (event.tuple, event.is_sequel, event.handshake) = (packet.tuple, 1, Handshake::UNKNOWN);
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
