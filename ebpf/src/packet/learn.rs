//! Learns shortcuts from the stack: sees a busy flow's packet arrive, and then sees what has become of it as it leaves.
//!
//! The stack forwards a packet on the CPU on which it arrived, before it takes the next. So one record for each CPU is
//! enough to pair the two. A packet that the stack drops, keeps, queues or encrypts teaches nothing.

use aya_ebpf::{
    btf_maps::{Array, PerCpuArray},
    macros::btf_map,
};
use shunt_common::{
    flow::{Side, Tuple},
    node::{Config, Device, DeviceFlags, control},
    shortcut::{Permit, Shortcut, ShortcutFlags, Tally},
    tcp::TcpFlags,
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    cache, forward,
    frame::Frame,
    headers::Packet,
    hook, shortcut,
    skb::{PACKET_HOST, Skb},
    tunnel,
};
use crate::{
    conntrack::filter,
    kernel,
    maps::{self, BpfMap, DEVICES, PERMIT_REQUESTS, PERMITS},
};

/// A sighted packet has a number with this bit in `tc_index`, and without the tags' top bit. Its address would not do:
/// the stack may copy a packet to make room in it.
const SERIALS: u32 = 0x4000;
/// Cilium keeps flags in the others, and may see the packet on a device that has no program of shunt's.
const SERIAL_BITS: u32 = 0x3fc0;

/// A packet on its way through the stack.
#[repr(C)]
struct Sighting {
    /// Complete as far as its arrival tells.
    draft: Shortcut,
    /// The client's tuple.
    client: Tuple,
    /// These three tell it from an earlier one that has waited in a queue.
    serial: u32,
    length: u32,
    seq: u32,
    source_mac: [u16; 3],
    ttl: u8,
    tos: u8,
    /// Its direction has had no shortcut in the round before.
    is_first: bool,
}

#[btf_map(name = "sighting")]
static SIGHTING: PerCpuArray<Sighting, 1> = PerCpuArray::new();

const PORTS: u32 = 1024;

/// The last source MAC at each bridge port, with the upper bits of the port's index.
#[btf_map(name = "port_macs")]
static PORT_MACS: Array<u64, { PORTS as usize }> = Array::new();

/// What is known of an arriving packet's flow.
#[derive(PartialEq, Eq)]
pub enum Standing {
    /// It is not busy, or this packet is a SYN or a FIN.
    Quiet,
    /// It is time to try learning, or this packet is a RST.
    Due,
    Learnt,
}

#[inline(always)]
pub fn count(packet: &Packet, digest: u32) -> Standing {
    let Some(tally) = cache::tally(digest) else { return Standing::Quiet };
    let is_own = tally.tag == digest as u16;
    if packet.segment.has(TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST) {
        if is_own {
            restart(tally);
        }
        if packet.segment.has(TcpFlags::RST) {
            return Standing::Due;
        }
    } else if !is_own {
        if tally.packets != Tally::LEARNT || !tally.is_busy(maps::now()) {
            tally.tag = digest as u16;
            restart(tally);
        }
    } else if tally.packets < Tally::ROUND {
        tally.packets += 1;
    } else {
        return if tally.packets == Tally::LEARNT { Standing::Learnt } else { Standing::Due };
    }
    Standing::Quiet
}

#[inline(always)]
fn restart(tally: &mut Tally) {
    (tally.packets, tally.round_began_at) = (0, 0);
}

/// For a packet that leaves. Conntrack must see the answer to a FIN or a RST too.
#[inline(always)]
pub fn notice_close(packet: &Packet) {
    if packet.segment.has(TcpFlags::FIN | TcpFlags::RST)
        && let Some(tally) = cache::own_tally(packet.tuple.reversed().digest())
    {
        restart(tally);
    }
}

/// For a SYN: the permit was for the connection that had its tuple before.
#[inline(always)]
pub fn revoke(client: &Tuple, scratch: &mut Tuple) {
    // A lookup takes no lock.
    if PERMITS.find(client).is_some() {
        *scratch = Permit::notice_key(client);
        PERMITS.delete(scratch);
        PERMITS.delete(client);
    }
}

/// For a packet of a flow that is not [`Standing::Quiet`], which is about to cross the stack.
#[inline(always)]
pub fn sight(skb: Skb, packet: &Packet) {
    let (Some(sighting), now) = (SIGHTING.find(&0), maps::now()) else { return };
    let is_wanted = if packet.segment.has(TcpFlags::RST) {
        PERMITS.find(&packet.tuple).is_some()
    } else {
        let Some(tally) = cache::own_tally(packet.tuple.digest()) else { return };
        let is_busy = tally.is_busy(now);
        sighting.is_first = tally.packets != Tally::LEARNT;
        (tally.packets, tally.round_began_at) = (0, now);
        is_busy
            && shortcut::is_ordinary(packet)
            && time::is_pending(maps::control_word(control::SHORTCUTS_UNTIL), now, control::LONGEST_LEASE)
            && hook::device_has(skb.ifindex(), DeviceFlags::SHORTCUTS)
    };
    if is_wanted && let Some(source_mac) = skb.read(6) {
        let draft = &mut sighting.draft;
        (draft.key, draft.ifindex, draft.arrival_mark) = (packet.tuple, skb.ifindex(), skb.mark());
        (draft.generation, draft.made_at, draft.dscp) = (hook::generation(), now, packet.ip.tos >> 2);
        draft.flags = ShortcutFlags::LEARNT;
        draft.flags.set(ShortcutFlags::FOR_OTHER_MAC, skb.pkt_type() != PACKET_HOST);
        let serial = SERIALS | kernel::random() & SERIAL_BITS;
        (sighting.serial, sighting.length, sighting.seq) = (serial, packet.ip.total_len(), packet.segment.seq);
        (sighting.source_mac, sighting.ttl, sighting.tos) = (source_mac, packet.ip.ttl, packet.ip.tos);
        skb.set_tc_index(serial as u16);
    }
}

/// An arriving packet loses its number too: its sender may have made that up.
#[inline(always)]
pub fn take_serial(skb: Skb) -> Option<u32> {
    let serial = skb.tc_index();
    (serial & !SERIAL_BITS == SERIALS).then(|| {
        skb.set_tc_index(0);
        serial
    })
}

/// For a packet that leaves with a number.
#[inline(always)]
pub fn conclude(skb: Skb, packet: &Packet, config: &Config, serial: u32) -> Option<()> {
    let sighting = SIGHTING.find(&0)?;
    let hops = sighting.ttl.wrapping_sub(packet.ip.ttl);
    let is_same = (sighting.serial, sighting.length, sighting.seq)
        == (serial, packet.ip.total_len(), packet.segment.seq)
        && (sighting.tos, sighting.draft.key.proto) == (packet.ip.tos, packet.tuple.proto)
        && hops <= 1;
    if is_same && packet.segment.has(TcpFlags::RST) {
        sighting.client = Permit::notice_key(&sighting.draft.key);
        PERMITS.put(&sighting.client, &Permit::default());
        ask(&sighting.client);
    }
    // The rest of this program could have more to do with any other.
    if !is_same || !shortcut::is_ordinary(packet) || filter::may_have(&packet.tuple) || packet.is_for(config.dsr_port) {
        return None;
    }
    if tunnel::may_be_reply(&packet.tuple) && tunnel::flow_of(&packet.tuple).is_some() {
        return None;
    }
    sighting.serial = 0;
    let Sighting { draft, client, source_mac, is_first, .. } = sighting;
    (draft.to, draft.macs, draft.exit_ifindex) = (packet.tuple, skb.read(0)?, skb.ifindex());
    let is_reply = find_client(draft, client)?;
    let is_fit = |device: &&mut Device| device.flags.contains(DeviceFlags::SHORTCUTS);
    let entry = maps::find(&DEVICES, &draft.ifindex).filter(is_fit)?.flags;
    let exit = maps::find(&DEVICES, &draft.exit_ifindex).filter(is_fit)?.flags;
    if entry.contains(DeviceFlags::RECEIVES_FOR_OTHERS) {
        *PORT_MACS.find(&(draft.ifindex % PORTS))? = at_port(draft.ifindex, *source_mac);
    }
    // A bridge that has forgotten a MAC sends to every port.
    let [a, b, c, ..] = draft.macs;
    let is_right_port = !exit.contains(DeviceFlags::RECEIVES_FOR_OTHERS)
        || *PORT_MACS.find(&(draft.exit_ifindex % PORTS))? == at_port(draft.exit_ifindex, [a, b, c]);
    let (seq, ack) = (packet.segment.seq, packet.segment.ack);
    if !(is_permitted(client, draft.made_at, if is_reply { [ack, seq] } else { [seq, ack] }) && is_right_port) {
        return None;
    }
    (draft.mark, draft.priority) = (skb.mark(), if skb.directive().is_ours() { 0 } else { skb.priority() });
    // Only the stack knows the route's MTU. A longer packet crosses it too, and so raises this.
    draft.mtu = forward::wire_length(skb, packet) as u16;
    draft.flags.set(ShortcutFlags::ROUTED, hops == 1);
    draft.flags.set(ShortcutFlags::XDP, shortcut::suits_xdp(draft, entry & exit));
    if cache::store(draft) {
        cache::own_tally(draft.key.digest())?.packets = Tally::LEARNT;
        // Conntrack has just noted this ACK, and would judge the client's RST by it however many follow.
        if *is_first && is_reply && packet.tuple.proto == Proto::TCP {
            ask(client);
        }
    }
    Some(())
}

/// Returns whether the packet is a backend's, or `None` if it is neither for one nor from one.
#[inline(always)]
fn find_client(draft: &Shortcut, client: &mut Tuple) -> Option<bool> {
    if maps::backend_id(&draft.to.destination()).is_some() {
        *client = draft.key;
        return Some(false);
    }
    *client = draft.to.reversed();
    client.side = Side::INGRESS;
    maps::backend_id(&draft.key.source()).map(|_| true)
}

#[inline(always)]
fn at_port(ifindex: u32, [a, b, c]: [u16; 3]) -> u64 {
    bytemuck::cast([a, b, c, (ifindex / PORTS) as u16])
}

/// Also asks the agent, when that is due.
#[inline(always)]
fn is_permitted(client: &Tuple, now: Ticks, seq: [u32; 2]) -> bool {
    let (is_granted, is_due) = match PERMITS.find(client) {
        Some(permit) => {
            let is_due = permit.is_due(now, seq);
            if is_due {
                (permit.asked_at, permit.seq) = (now, seq);
            }
            (permit.is_granted(now), is_due)
        }
        None => (false, PERMITS.put_new(client, &Permit { until: 0, first_asked_at: now, asked_at: now, seq })),
    };
    if is_due {
        ask(client);
    }
    is_granted
}

#[inline(always)]
fn ask(key: &Tuple) {
    // With a full ring, a busy flow asks again later, and the entry of one that is reset expires.
    let _ = PERMIT_REQUESTS.output(key, 0);
}
