//! Direct server return, at the backend's node: looks inside an encapsulated packet, and takes the outer headers off.

use aya_ebpf::bindings::{BPF_F_ADJ_ROOM_FIXED_GSO, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC};
use shunt_common::{
    Addr, AddrPort,
    node::{ConfigFlags, control},
    report::Reason,
    service::RangeKey,
    time,
    wire::{DsrHeader, UDP_LEN},
};

use super::{
    frame::{Done, Frame},
    headers::{Flags, Packet},
    hook, parse,
    skb::Skb,
    verdict::{Staged, Stop},
};
use crate::maps::{self, CONFIG, CONTROL, GREETINGS, Table, WAKEUPS};

/// If a datagram for the DSR port is an encapsulated one from another node, makes `packet` describe what is inside.
///
/// The outer headers come off only once that is accepted. Otherwise it goes on as it is, to another named agent or to
/// a closed port.
#[inline(never)]
pub fn inspect(skb: Skb, packet: &mut Packet) -> Staged {
    let header = match skb.read::<DsrHeader>(packet.ip.l4 + UDP_LEN) {
        Some(header) if header.is_ours() && !packet.has(Flags::RELATED) => header,
        _ => return Ok(()),
    };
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
    let v6 = packet.is_v6();
    let address = packet.ip.l4 + UDP_LEN + size_of::<DsrHeader>() as u32;
    let inner = address + DsrHeader::address_len(v6);
    let is_plain = !packet.has(Flags::FRAGMENT) && inner.wrapping_sub(packet.ip.l3) == DsrHeader::overhead(v6);
    if !is_plain || !header.is_readable(v6) || skb.read_into::<16, _>(address, &mut packet.buffer).is_err() {
        return Err(Stop::ignore(Reason::DSR_UNREADABLE));
    }
    let [a, b, c, d, ..] = packet.buffer;
    packet.named_backend = AddrPort::new(if v6 { Addr::v6([a, b, c, d]) } else { Addr::v4(a) }, header.backend_port);
    let end = packet.ip.end;
    packet.ip.l3 = inner;
    packet.flags = Flags::ENCAPSULATED.or(if v6 { Flags::V6 } else { Flags::NONE });
    parse::headers(skb, packet)?;
    if packet.ip.end <= end { Ok(()) } else { Err(Stop::ignore(Reason::MALFORMED)) }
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
