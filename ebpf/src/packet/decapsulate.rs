//! Direct server return, at the backend's node: looks inside an encapsulated packet, and takes the outer headers off.

use aya_ebpf::bindings::{BPF_F_ADJ_ROOM_FIXED_GSO, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC};
use shunt_common::{
    node::{ConfigFlags, control},
    report::Reason,
    service::RangeKey,
    time,
    wire::DsrHeader,
};

use super::{
    frame::Done,
    geneve,
    headers::Packet,
    hook,
    skb::Skb,
    stop::{Staged, Stop},
};
use crate::maps::{self, BpfMap, CONFIG, CONTROL, GREETINGS, WAKEUPS};

/// If a datagram for the DSR port is an encapsulated one from another node, makes `packet` describe what is inside.
///
/// The outer headers come off only once that is accepted. Otherwise it goes on as it is, to another named agent or to
/// a closed port.
#[inline(never)]
pub fn inspect(skb: Skb, packet: &mut Packet) -> Staged {
    let Some(header) = geneve::header(skb, packet) else { return Ok(()) };
    if hook::is_for_another_device(skb) {
        return Err(Stop::PASS);
    }
    // Masqueraded on its way out, a pod's packet would pass for this node's.
    if hook::is_pod_side(skb.ifindex()) {
        return Err(Stop::drop(Reason::DSR_NOT_FROM_NODE));
    }
    if !maps::is_own_address(&packet.tuple.dst) {
        return Ok(());
    }
    wake_agent();
    if header.is_hello() {
        GREETINGS.put(&packet.tuple.src, &maps::now());
        return Err(Stop::PASS);
    }
    if !maps::in_ranges(RangeKey::NODES, &packet.tuple.src) {
        return Err(Stop::ignore(Reason::DSR_NOT_FROM_NODE));
    }
    geneve::read_inner(skb, &header, packet)
}

/// An agent that uses no DSR itself learns here that it needs the list of nodes.
#[inline(always)]
fn wake_agent() {
    let now = maps::now();
    if let (Some(heard_at), Some(config)) = (CONTROL.find(&control::DSR_HEARD_AT), CONFIG.get(0))
        && (*heard_at == 0 || time::since(*heard_at, now) > time::seconds(1))
    {
        *heard_at = now;
        if !config.flags.contains(ConfigFlags::WATCHING_PEERS) {
            // A full ring has wake-ups enough in it.
            let _ = WAKEUPS.output(0, 0);
        }
    }
}

#[inline(never)]
pub fn strip(skb: Skb, packet: &mut Packet) -> Done {
    let overhead = DsrHeader::overhead(packet.is_v6());
    skb.adjust_room(-(overhead as i32), BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO)?;
    let (ip, quoted) = (&mut packet.ip, &mut packet.quoted);
    for offset in [&mut ip.l3, &mut ip.l4, &mut ip.end, &mut quoted.l3, &mut quoted.l4] {
        *offset = offset.wrapping_sub(overhead);
    }
    Ok(())
}
