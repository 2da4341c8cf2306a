//! Gives later fragments the ports that only the first one carries.
//!
//! A fragment that comes before its first may be anyone's, so it goes on untouched, and a copy is kept. If the first
//! turns out to be shunt's, the copy is sent in again behind it.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use shunt_common::{
    fragment::{Datagram, DatagramKey, LIFETIME},
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    frame::{Done, Frame, Refused},
    headers::{Flags, Packet},
    skb::{Skb, Tag},
    stop::{Staged, Stop},
};
use crate::{
    kernel::{self, AGAIN},
    maps::{self, BpfMap, DATAGRAM_COUNT, DATAGRAM_PORTS, SETTINGS},
};

/// The largest datagram is 45 fragments on Ethernet.
const EARLY_SLOTS: u32 = 128;

#[repr(C)]
struct EarlyFragment {
    datagram: DatagramKey,
    came_at: Ticks,
    /// Zero once it has been asked for.
    is_waiting: u32,
    mark: u32,
    len: u32,
    /// From the IP header on. There is room for a jumbo frame.
    bytes: [u64; 1152],
}

#[btf_map(name = "early_fragments")]
static EARLY: Array<EarlyFragment, { EARLY_SLOTS as usize }> = Array::new();
#[btf_map(name = "early_count")]
static EARLY_COUNT: Array<u32, 1> = Array::new();

#[inline(always)]
fn key_of(packet: &Packet) -> DatagramKey {
    // IPv6 identifies a datagram without its protocol.
    let proto = if packet.is_v6() { 0 } else { packet.ip.proto.0.into() };
    DatagramKey { src: packet.ip.src, dst: packet.ip.dst, id: packet.ip.fragment_id, proto }
}

/// Done for every datagram, shunt's or not, so that a reused id never finds an older datagram's ports.
#[inline(never)]
pub fn complete(skb: Skb, packet: &mut Packet) -> Staged {
    let (key, now) = (key_of(packet), maps::now());
    let known = DATAGRAM_PORTS.find(&key).filter(|known| known.is_current(now));
    if packet.has(Flags::FIRST_FRAGMENT) {
        if known.is_some_and(|known| known.proto == 0) {
            packet.set(Flags::OVERTAKEN);
        }
        packet.snat_id = next_id();
        let (ports, proto) = (packet.tuple.ports(), packet.tuple.proto.0.into());
        DATAGRAM_PORTS.put(
            &key,
            &Datagram { ports, proto, snat_id: packet.snat_id, seen_at: now, balance: packet.ip.fragment_share },
        );
        return Ok(());
    }
    if let Some(first) = known.filter(|known| known.proto != 0) {
        (first.balance, first.seen_at) = (first.balance.wrapping_add(packet.ip.fragment_share), now);
        packet.set_ports(first.ports);
        (packet.tuple.proto, packet.snat_id) = (Proto(first.proto as u8), first.snat_id);
        return Ok(());
    }
    // The node sends its own in order, and so does a router that has reassembled them.
    if packet.is_ingress() {
        DATAGRAM_PORTS.put(&key, &Datagram { ports: 0, proto: 0, snat_id: 0, seen_at: now, balance: 0 });
        keep(skb, packet.link_len, &key, now);
    }
    Err(Stop::PASS)
}

/// Has the rest of this first fragment's datagram follow it into the stack, although its flow is shunt's.
#[inline(never)]
pub fn disown(packet: &Packet) {
    if let Some(datagram) = DATAGRAM_PORTS.find(&key_of(packet)) {
        datagram.ports = 0;
    }
}

/// An odd stride repeats no id before it has used them all.
#[inline(always)]
fn next_id() -> u32 {
    let (Some(count), Some(settings)) = (DATAGRAM_COUNT.find(&0), SETTINGS.get(0)) else { return 0 };
    kernel::fetch_add(count, 1).wrapping_mul(settings.stride).wrapping_add(settings.secret)
}

#[inline(always)]
fn keep(skb: Skb, link_len: u32, key: &DatagramKey, now: Ticks) {
    let slot = EARLY_COUNT.find(&0).and_then(|count| EARLY.find(&(kernel::fetch_add(count, 1) % EARLY_SLOTS)));
    let Some(slot) = slot else { return };
    (slot.datagram, slot.came_at, slot.mark, slot.len) = (*key, now, skb.mark(), skb.len().wrapping_sub(link_len));
    slot.is_waiting = skb.read_part(link_len, slot.len, &mut slot.bytes).is_ok().into();
}

/// Sends in a copy of this first fragment for each fragment that came before it. [`restore`] then remakes the copies.
#[inline(never)]
pub fn replay(skb: Skb, packet: &Packet) {
    extern "C" fn step(index: u32, state: &mut &mut (Skb, DatagramKey, Ticks)) -> u64 {
        let (skb, key, now) = &**state;
        if let Some(slot) = EARLY.find(&index)
            && slot.is_waiting != 0
            && (slot.datagram.id, slot.datagram.proto) == (key.id, key.proto)
            && (slot.datagram.src, slot.datagram.dst) == (key.src, key.dst)
            && time::since(slot.came_at, *now) < LIFETIME
        {
            slot.is_waiting = 0;
            skb.set_mark(index);
            skb.send_copy_in();
        }
        AGAIN
    }

    let (mark, tc_index) = (skb.mark(), skb.tc_index());
    skb.set_tag(Tag::REPLAY);
    kernel::repeat(EARLY_SLOTS, &mut (skb, key_of(packet), maps::now()), step);
    skb.set_mark(mark);
    skb.set_tc_index(tc_index as u16);
}

#[inline(never)]
pub fn restore(skb: Skb, link_len: u32) -> Done {
    // A slot that is waiting again has gone to another fragment.
    let slot = EARLY.find(&skb.mark()).filter(|slot| slot.is_waiting == 0).ok_or(Refused)?;
    skb.set_mark(slot.mark);
    skb.resize(link_len + slot.len)?;
    skb.write_part(link_len, slot.len, &slot.bytes)
}
