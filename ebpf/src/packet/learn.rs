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
    progress::Progress,
    shortcut::{Permit, Shortcut, ShortcutFlags, Tally},
    tcp::TcpFlags,
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    cache, forward,
    frame::Frame,
    headers::Packet,
    hook, progress, shortcut,
    skb::{PACKET_HOST, Skb},
    tunnel,
};
use crate::{
    conntrack::filter,
    kernel,
    maps::{self, BpfMap, DEVICES, PERMITS},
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
    /// Of the client's direction and of the backend's, if they have none yet. For UDP, only the tuples are used.
    ends: [Progress; 2],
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
    /// It is not busy, or this packet is a SYN, a FIN or a RST.
    Quiet,
    /// It is time to try learning.
    Due,
    Learnt,
}

#[inline(always)]
pub fn count(packet: &Packet, digest: u32) -> Standing {
    let Some(tally) = cache::tally(digest) else { return Standing::Quiet };
    if !tally.is_of(digest) {
        if tally.packets != Tally::LEARNT || !tally.is_busy(maps::now()) {
            tally.claim(digest);
            restart(tally);
        }
    } else if packet.segment.has(TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST) {
        restart(tally);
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

/// For a packet of a flow that is not [`Standing::Quiet`], which is about to cross the stack.
#[inline(always)]
pub fn sight(skb: Skb, packet: &Packet) {
    let (Some(sighting), Some(tally)) = (SIGHTING.find(&0), cache::own_tally(packet.tuple.digest())) else { return };
    let now = maps::now();
    let is_busy = tally.is_busy(now);
    sighting.is_first = tally.packets != Tally::LEARNT;
    (tally.packets, tally.round_began_at) = (0, now);
    if is_busy
        && shortcut::is_ordinary(packet)
        && time::is_pending(maps::control_word(control::SHORTCUTS_UNTIL), now, control::LONGEST_LEASE)
        && hook::device_has(skb.ifindex(), DeviceFlags::SHORTCUTS)
        && let Some(source_mac) = skb.read(6)
    {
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
    // The rest of this program could have more to do with any other.
    if !is_same || !shortcut::is_ordinary(packet) || filter::may_have(&packet.tuple) || packet.is_for(config.dsr_port) {
        return None;
    }
    if tunnel::may_be_reply(&packet.tuple) && tunnel::flow_of(&packet.tuple).is_some() {
        return None;
    }
    sighting.serial = 0;
    let Sighting { draft, ends: [client, backend], source_mac, is_first, .. } = sighting;
    (draft.to, draft.macs, draft.exit_ifindex) = (packet.tuple, skb.read(0)?, skb.ifindex());
    let is_reply = find_ends(draft, client, backend)?;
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
    let (seq, ack) = (packet.segment.end(), packet.segment.ack);
    let (numbers, is_tcp) = (if is_reply { [ack, seq] } else { [seq, ack] }, packet.tuple.proto == Proto::TCP);
    client.start(false, numbers[0], numbers[1]);
    backend.start(true, numbers[1], numbers[0]);
    if is_tcp && !(progress::begin(client) && progress::begin(backend))
        || !(is_permitted(&client.tuple, draft.made_at, numbers) && is_right_port)
    {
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
        if *is_first && is_reply && is_tcp {
            progress::tell_agent(&client.tuple);
        }
    }
    Some(())
}

/// Fills in the tuples. Returns whether the packet is a backend's, or `None` if it is neither for one nor from one.
#[inline(always)]
fn find_ends(draft: &Shortcut, client: &mut Progress, backend: &mut Progress) -> Option<bool> {
    let is_reply = maps::backend_id(&draft.to.destination()).is_none();
    let (own, other) = if is_reply { (backend, client) } else { (client, backend) };
    other.tuple = draft.to.reversed();
    other.tuple.side = Side::INGRESS;
    (own.tuple, own.other, other.other) = (draft.key, other.tuple, draft.key);
    (!is_reply || maps::backend_id(&draft.key.source()).is_some()).then_some(is_reply)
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
        progress::tell_agent(client);
    }
    is_granted
}
