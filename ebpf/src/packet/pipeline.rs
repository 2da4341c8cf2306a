//! Takes a packet through the stages, and hands each the values that the earlier ones made.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use shunt_common::{
    conntrack::Entry,
    flow::Side,
    node::Config,
    report::{Event, Reason},
    wire::Proto,
};

use super::{
    admit::{self, Admission},
    decapsulate, encapsulate,
    forward::{self, Forwarding},
    fragments,
    headers::{Flags, Packet},
    hook::Hook,
    mss, observe, parse,
    reject::{self, Answer},
    review::{self, Outcome},
    rewrite, send,
    skb::{Skb, Tag},
    stop::{Staged, Stop},
    track::{self, Flow},
    verdict::Verdict,
};
use crate::maps::{CONFIG, Table};

/// The stack is too small for these. A TC program is not preempted, so one set for each CPU will do.
#[repr(C)]
struct Values {
    packet: Packet,
    hook: Hook,
    flow: Flow,
    admission: Admission,
    forwarding: Forwarding,
    clamp: mss::Clamp,
    answer: Answer,
    event: Event,
}

#[btf_map(name = "values")]
static VALUES: PerCpuArray<Values, 1> = PerCpuArray::new();

#[inline(always)]
pub fn run<const INGRESS: bool>(skb: Skb, link_len: u32) -> Verdict {
    let (Some(values), Some(config)) = (VALUES.find(&0), CONFIG.get(0)) else { return Verdict::NEXT };
    let tag = skb.take_tag(config.redirect_tag);
    match tag {
        Some(Tag::ENCAPSULATED) if !INGRESS => {}
        Some(Tag::REPLAY) if INGRESS => {
            if fragments::restore(skb, link_len).is_err() {
                return Verdict::DROP;
            }
        }
        Some(tag) => return send::tagged(skb, tag, link_len, INGRESS),
        // A VLAN's packets are seen again, untagged, on its own device.
        None if skb.has_vlan() => return Verdict::NEXT,
        None => {}
    }
    let packet = &mut values.packet;
    if let Err(stop) = read::<INGRESS>(skb, link_len, config, packet) {
        if stop != Stop::PASS {
            observe::not_served(skb, packet, 0, stop.reason(), &mut values.event);
        }
        return if stop.is_drop() { Verdict::DROP } else { Verdict::NEXT };
    }
    if !INGRESS && tag.is_some() && is_for_dsr_port(packet, config) && !packet.has(Flags::RELATED) {
        return encapsulate::set_outer_source(skb, packet).map_or(Verdict::DROP, |()| Verdict::NEXT);
    }
    let entry = track::find(skb, packet);
    if entry.is_none() && !admit::may_concern_us::<INGRESS>(skb, packet, config) {
        return Verdict::NEXT;
    }
    serve::<INGRESS>(skb, values, entry)
}

/// Makes `packet` describe what conntrack goes by: the inner packet, with its datagram's ports.
#[inline(always)]
pub fn read<const INGRESS: bool>(skb: Skb, link_len: u32, config: &Config, packet: &mut Packet) -> Staged {
    let side = if INGRESS { Side::INGRESS } else { Side::EGRESS };
    parse::packet(skb, side, link_len, packet)?;
    if INGRESS && is_for_dsr_port(packet, config) {
        decapsulate::inspect(skb, packet)?;
    }
    if packet.has(Flags::FRAGMENT) {
        fragments::complete(skb, packet)?;
    }
    // Set again, so that the compiler knows it.
    packet.tuple.side = side;
    Ok(())
}

#[inline(always)]
fn is_for_dsr_port(packet: &Packet, config: &Config) -> bool {
    packet.tuple.dst_port == config.dsr_port && packet.tuple.proto == Proto::UDP
}

/// Everything that other people's packets do not need.
#[inline(always)]
fn serve<const INGRESS: bool>(skb: Skb, values: &mut Values, entry: Option<&mut Entry>) -> Verdict {
    if !values.hook.read(skb) && entry.is_none() {
        return Verdict::NEXT;
    }
    values.admission.choice.frontend.id = 0;
    let outcome = find_or_open::<INGRESS>(skb, values, entry).and_then(|()| deliver::<INGRESS>(skb, values));
    let (verdict, reason) = match outcome {
        Ok(verdict) => (verdict, Reason(0)),
        Err(stop) => (give_up(skb, values, stop), stop.reason()),
    };
    observe::trace(skb, &values.packet, verdict, reason);
    verdict
}

/// Fills `values.flow`.
#[inline(always)]
fn find_or_open<const INGRESS: bool>(skb: Skb, values: &mut Values, entry: Option<&mut Entry>) -> Staged {
    let Values { packet, hook, flow, admission, event, .. } = values;
    admission.previous = Outcome::Absent;
    if let Some(entry) = entry {
        let finding = track::follow(skb, packet, hook.now, entry, flow)?;
        admission.previous = review::flow(packet, flow, finding, &mut admission.choice, hook.now)?;
    }
    if admission.previous != Outcome::Kept && admit::new_flow::<INGRESS>(skb, packet, hook, admission, flow)? {
        observe::new_flow(skb, packet, flow, event);
    }
    Ok(())
}

#[inline(always)]
fn deliver<const INGRESS: bool>(skb: Skb, values: &mut Values) -> Staged<Verdict> {
    let Values { packet, hook, flow, forwarding, clamp, .. } = values;
    if INGRESS && packet.has(Flags::OVERTAKEN) {
        fragments::replay(skb, packet);
    }
    if INGRESS && packet.has(Flags::ENCAPSULATED) {
        decapsulate::strip(skb, packet)?;
    }
    forward::plan::<INGRESS>(skb, packet, hook, &flow.rule, forwarding)?;
    rewrite::packet::<INGRESS>(skb, packet, &flow.rule, forwarding, clamp)?;
    send::packet::<INGRESS>(skb, packet, hook, flow, forwarding)
}

#[inline(never)]
fn give_up(skb: Skb, Values { packet, hook, admission, answer, event, .. }: &mut Values, stop: Stop) -> Verdict {
    if stop != Stop::PASS {
        observe::not_served(skb, packet, admission.choice.frontend.id, stop.reason(), event);
    }
    if !stop.is_reject() {
        return if stop.is_drop() { Verdict::DROP } else { Verdict::NEXT };
    }
    let has_outer_headers = packet.ip.l3 != packet.link_len;
    if has_outer_headers && decapsulate::strip(skb, packet).is_err() {
        return Verdict::DROP;
    }
    reject::packet(skb, packet, hook, stop, answer)
}
