//! Changes a packet as its flow and its way out call for.

use shunt_common::{
    flow::{Action, Path, Rule, Tuple},
    netfilter::Directive,
    tcp::TcpFlags,
    wire::Proto,
};

use super::{
    encapsulate,
    forward::Forwarding,
    frame::Done,
    headers::{Flags, Packet},
    mss, nat,
    skb::Skb,
};

#[inline(always)]
pub fn packet<const INGRESS: bool>(
    skb: Skb,
    packet: &Packet,
    rule: &Rule,
    forwarding: &mut Forwarding,
    clamp: &mut mss::Clamp,
) -> Done {
    if INGRESS && forwarding.action == Action::ENCAPSULATE {
        if forwarding.crosses_stack {
            encapsulate::address_for_stack(skb, packet, &mut forwarding.routed);
        } else {
            skb.set_directive(Directive::ENCAPSULATED);
        }
        return encapsulate(skb, packet, &forwarding.routed, rule);
    }
    let is_syn = packet.tuple.proto == Proto::TCP && packet.segment.has(TcpFlags::SYN) && !packet.has(Flags::RELATED);
    if is_syn && rule.is_reply() && rule.path == Path::DSR_BACKEND {
        clamp.apply(skb, packet, rule.ifindex)?;
    }
    // It skips the stack, so these programs do the router's part.
    let is_hop = INGRESS && matches!(forwarding.action, Action::ROUTE | Action::RETURN);
    nat::translate(skb, packet, rule, is_hop.into(), &mut forwarding.sctp)
}

#[inline(never)]
fn encapsulate(skb: Skb, packet: &Packet, outer: &Tuple, rule: &Rule) -> Done {
    encapsulate::add_headers(skb, nat::Header::of(packet, 1), &packet.ip, outer, rule)
}
