//! Finds a packet's flow, and records the packet in it.

use shunt_common::{
    conntrack::{Entry, Queue},
    flow::{FlowFlags, Path, Rule},
    report::Reason,
    service::PortId,
    tcp::{Direction, DirectionFlags, TcpFlags},
    time::Ticks,
    wire::Proto,
};

use super::{
    headers::{Flags, Packet},
    hook, link,
    skb::Skb,
    stop::{Staged, Stop},
};
use crate::{
    conntrack::{filter, table},
    maps::CONFIG,
};

/// What the later stages need of the packet's entry. They get a copy, since another CPU may remove the entry.
#[repr(C)]
pub struct Flow {
    pub rule: Rule,
    pub service: PortId,
    pub macs: [u16; 6],
}

/// What a packet showed of its flow.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Current,
    /// It goes on only if its backend is still serving, selected or present.
    NeedsServing,
    NeedsSelected,
    NeedsPresent,
    /// It is over. The packet may start another.
    Over,
    /// The same, and the next flow needs another source port.
    Contested,
    /// The packet is not the flow's after all.
    Foreign,
}

#[inline(always)]
pub fn find(skb: Skb, packet: &Packet) -> Option<&'static mut Entry> {
    let tuple = &packet.tuple;
    let may_exist = filter::may_have(&tuple.destination()) || filter::may_have(&tuple.source());
    if !may_exist || packet.is_ingress() && hook::is_for_another_device(skb) {
        return None;
    }
    table::find(tuple)
}

#[inline(always)]
pub fn follow(skb: Skb, packet: &Packet, now: Ticks, entry: &mut Entry, flow: &mut Flow) -> Staged<Finding> {
    (flow.rule, flow.service, flow.macs) = (entry.rule, entry.service, entry.macs);
    if packet.has(Flags::RELATED) {
        return Ok(Finding::Current);
    }
    if is_routine(skb, packet, entry, now) {
        if packet.tuple.proto == Proto::TCP {
            entry.direction.advance(&packet.segment, now);
        }
    } else {
        let is_forged = has_moved(skb, entry)
            && packet.is_ingress()
            && hook::is_pod_side(skb.ifindex())
            && !hook::is_pod_side(entry.rule.ifindex);
        if is_forged {
            return Err(Stop::drop(Reason::FORGED_SOURCE));
        }
        let finding = record(skb, packet, entry, now);
        if finding != Finding::Current {
            return Ok(finding);
        }
    }
    if entry.direction.seen_at != now {
        entry.direction.seen_at = now;
    }
    Ok(backend_check(packet, entry, now))
}

/// It can change no state, so the other entry is not needed.
#[inline(always)]
fn is_routine(skb: Skb, packet: &Packet, entry: &Entry, now: Ticks) -> bool {
    let is_open = entry.direction.flags == DirectionFlags::SEEN | DirectionFlags::CONFIRMED;
    !has_moved(skb, entry)
        && match packet.tuple.proto {
            Proto::TCP => is_open && packet.segment.is_plain(),
            // Only time confirms a UDP flow, so one look in each tick is enough.
            Proto::UDP => is_open || entry.direction.flags == DirectionFlags::SEEN && entry.direction.seen_at == now,
            _ => is_open && !packet.has(Flags::OPENS),
        }
}

/// The client's packets now come by another device, so replies must leave by that one.
#[inline(always)]
fn has_moved(skb: Skb, entry: &Entry) -> bool {
    !entry.rule.is_reply() && entry.rule.ifindex != skb.ifindex()
}

#[inline(never)]
fn record(skb: Skb, packet: &Packet, entry: &mut Entry, now: Ticks) -> Finding {
    if entry.rule.is_one_way() {
        return record_one_way(skb, packet, entry, now);
    }
    let Some(partner) = table::partner(&packet.tuple, entry) else {
        return if entry.rule.is_reply() {
            Finding::Current
        } else if !entry.rule.has(FlowFlags::CONTESTED) || entry.has_expired(&entry.direction, now) {
            Finding::Over
        } else if packet.has(Flags::OPENS) {
            Finding::Contested
        } else {
            Finding::Current
        };
    };
    let (is_reply, is_tcp, segment) = (entry.rule.is_reply(), packet.tuple.proto == Proto::TCP, &packet.segment);
    let starts_again = packet.has(Flags::OPENS) && !is_reply && entry.direction.is_closed(&partner.direction);
    if starts_again || entry.has_expired(&partner.direction, now) {
        return Finding::Over;
    }
    if is_reply && is_tcp && answers_another_connection(packet, entry) {
        return give_back(packet, partner);
    }
    if has_moved(skb, entry) {
        (entry.rule.ifindex, partner.rule.ifindex) = (skb.ifindex(), skb.ifindex());
        partner.macs = link::reply_macs(skb, packet.link_len);
    }
    let confirms = entry.is_confirmed_by(&partner.direction, segment, now);
    if !is_tcp {
        entry.direction.flags |= DirectionFlags::SEEN;
    // A SYN-ACK sets the numbers of both directions, so only the backend's is believed.
    } else if is_reply || packet.has(Flags::OPENS) || !segment.has(TcpFlags::SYN) {
        entry.direction.record(&mut partner.direction, segment, now);
    }
    if confirms {
        entry.direction.flags |= DirectionFlags::CONFIRMED;
        partner.direction.flags |= DirectionFlags::CONFIRMED;
    }
    let (original, reply) = if is_reply { (partner, entry) } else { (entry, partner) };
    if table::settle(original, &reply.direction) {
        requeue_if_finished(&reply.rule, original, now);
    }
    Finding::Current
}

#[inline(always)]
fn record_one_way(skb: Skb, packet: &Packet, entry: &mut Entry, now: Ticks) -> Finding {
    let own = entry.direction;
    if packet.has(Flags::OPENS) && own.is_closed(&own) || entry.has_expired(&own, now) {
        return Finding::Over;
    }
    entry.rule.ifindex = skb.ifindex();
    let confirms = own.flags.contains(DirectionFlags::CONFIRMED) || entry.is_confirmed_by(&own, &packet.segment, now);
    if packet.tuple.proto == Proto::TCP {
        entry.direction.record(&mut Direction::unseen(now), &packet.segment, now);
    }
    entry.direction.flags.set(DirectionFlags::CONFIRMED, confirms);
    let own = entry.direction;
    if table::settle(entry, &own) && is_in_wrong_queue(entry, now) {
        table::enqueue(&packet.tuple, entry, Queue::CLOSED, now);
    }
    Finding::Current
}

/// Eviction must find a finished flow at once, and looks for them only in the first three queues.
#[inline(always)]
fn is_in_wrong_queue(original: &Entry, now: Ticks) -> bool {
    original.is_finished(now) && original.queue > Queue::RECENT.0.into()
}

#[inline(never)]
fn requeue_if_finished(reply: &Rule, original: &mut Entry, now: Ticks) {
    if is_in_wrong_queue(original, now) {
        table::enqueue(&reply.to.reversed(), original, Queue::CLOSED, now);
    }
}

/// The answer to the client's SYN is no SYN-ACK: the backend already has a connection with the translated tuple. That
/// may be the node's own, one that the kernel masquerades, or one in TIME_WAIT.
///
/// Where it is known to be the last, the client's RST should go through and end it.
#[inline(always)]
fn answers_another_connection(packet: &Packet, reply: &Entry) -> bool {
    !packet.segment.has(TcpFlags::SYN | TcpFlags::RST)
        && !reply.direction.flags.contains(DirectionFlags::SEEN)
        && !reply.rule.has(FlowFlags::ADOPTED | FlowFlags::REUSES_PORT)
}

/// Gives the tuple back to its owner. A bare ACK still goes to the client, which makes it repeat its SYN at once.
#[inline(always)]
fn give_back(packet: &Packet, original: &mut Entry) -> Finding {
    original.rule.flags |= FlowFlags::CONTESTED;
    table::delete(&packet.tuple);
    if packet.segment.payload == 0 { Finding::Current } else { Finding::Foreign }
}

#[inline(always)]
fn backend_check(packet: &Packet, entry: &mut Entry, now: Ticks) -> Finding {
    if entry.rule.is_reply() || !entry.rule.path.is_to_frontend() {
        return Finding::Current;
    }
    if packet.tuple.proto == Proto::UDP {
        match CONFIG.get(0) {
            Some(config) if entry.epoch != config.epoch => {
                entry.epoch = config.epoch;
                Finding::NeedsServing
            }
            _ => Finding::Current,
        }
    } else if packet.has(Flags::OPENS) {
        Finding::NeedsSelected
    } else if matches!(entry.rule.path, Path::DSR_ENTRY | Path::DSR_BACKEND)
        && entry.direction.is_stalled(&packet.segment, now)
    {
        Finding::NeedsPresent
    } else {
        Finding::Current
    }
}
