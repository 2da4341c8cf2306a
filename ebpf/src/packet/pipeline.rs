//! Takes a packet through the stages. Most packets end here: they are other people's, or their flow has a shortcut.

use core::ops::ControlFlow::{self, Break, Continue};

use shunt_common::{
    conntrack::Entry,
    flow::Side,
    node::Config,
    report::Reason,
    wire::{ETHER_TYPE_ARP, ETHER_TYPE_V4, ETHER_TYPE_V6, Proto},
};

use super::{
    admit, encapsulate, fragments,
    frame::Frame,
    headers::{Flags, Packet},
    hook, observe, parse, send, shortcut,
    skb::{Skb, Tag},
    slow_path,
    track::{self, Finding},
    values::Values,
    verdict::Verdict,
};
use crate::{
    conntrack::{filter, table},
    maps::{self, CONFIG},
    report,
};

#[inline(always)]
pub fn run<const INGRESS: bool>(skb: Skb, link_len: u32) -> Verdict {
    let Some(config) = CONFIG.get(0) else { return Verdict::NEXT };
    let tag = skb.take_tag(config.redirect_tag);
    match tag {
        Some(Tag::ENCAPSULATED) if !INGRESS => {}
        Some(Tag::REPLAY) if INGRESS && fragments::restore(skb, link_len).is_ok() => {}
        Some(Tag::REPLAY) => return Verdict::DROP,
        Some(tag) => return send::tagged(skb, tag, link_len, INGRESS),
        // A VLAN's packets are seen again, untagged, on its own device.
        None if skb.has_vlan() => return Verdict::NEXT,
        None => {}
    }
    let is_v6 = match skb.ether_type() {
        ETHER_TYPE_V4 if !is_bystander::<INGRESS, false>(skb, link_len, config) => false,
        ETHER_TYPE_V6 if !is_bystander::<INGRESS, true>(skb, link_len, config) => true,
        ETHER_TYPE_ARP if link_len != 0 => return slow_path::respond::<INGRESS>(skb),
        _ => return Verdict::NEXT,
    };
    let Some(values) = Values::get() else { return Verdict::NEXT };
    let (packet, side) = (&mut values.packet, side::<INGRESS>());
    let is_plain = if is_v6 {
        parse::plain::<true>(skb, side, link_len, packet)
    } else {
        parse::plain::<false>(skb, side, link_len, packet)
    };
    if (!is_plain || INGRESS && packet.is_for(config.dsr_port))
        && let Err(verdict) = slow_path::read(skb)
    {
        let may_be_discovery = verdict == Verdict::NEXT && packet.ip.proto == Proto::ICMP6 && link_len != 0;
        return if may_be_discovery { slow_path::respond::<INGRESS>(skb) } else { verdict };
    }
    if may_interest_a_monitor(packet) {
        slow_path::introduce(skb);
    }
    if !INGRESS && tag.is_some() && packet.is_for(config.dsr_port) && !packet.has(Flags::RELATED) {
        return encapsulate::set_outer_source(skb, packet).map_or(Verdict::DROP, |()| Verdict::NEXT);
    }
    if INGRESS && hook::is_for_another_device(skb) {
        return Verdict::NEXT;
    }
    let mut entry = filter::may_have(&packet.tuple).then(|| table::find(&packet.tuple)).flatten();
    if entry.is_none() && !admit::concerns_us::<INGRESS>(skb, packet, config, &mut values.admission.probe) {
        return Verdict::NEXT;
    }
    (values.hook.now, values.hook.generation) = (maps::now_by(config), hook::generation());
    let step =
        if let Some(entry) = &mut entry { follow(skb, config, values, entry) } else { Continue(Finding::Absent) };
    match step {
        Break(verdict) => verdict,
        Continue(finding) => slow_path::serve::<INGRESS>(skb, entry, finding),
    }
}

#[inline(always)]
fn may_interest_a_monitor(packet: &Packet) -> bool {
    packet.tuple.proto == Proto::UDP && report::may_be_monitored()
}

#[inline(always)]
const fn side<const INGRESS: bool>() -> Side {
    if INGRESS { Side::INGRESS } else { Side::EGRESS }
}

/// Parses into registers, so that only the fields which these tests need are read, and nothing is written.
#[inline(always)]
fn is_bystander<const INGRESS: bool, const V6: bool>(skb: Skb, link_len: u32, config: &Config) -> bool {
    let packet = &mut Packet::blank();
    parse::plain::<V6>(skb, side::<INGRESS>(), link_len, packet)
        && !filter::may_have(&packet.tuple)
        && !packet.is_for(config.dsr_port)
        && !admit::may_concern_us::<INGRESS>(skb, packet, config)
        && !may_interest_a_monitor(packet)
}

/// Breaks if the packet has taken its flow's shortcut.
#[inline(always)]
fn follow(skb: Skb, config: &Config, values: &mut Values, entry: &mut Entry) -> ControlFlow<Verdict, Finding> {
    let Values { packet, hook, flow, .. } = values;
    flow.copy_from(entry);
    let is_quiet = track::follow_quietly(skb.ifindex(), packet, config, hook.now, entry);
    let finding = if is_quiet { Finding::Current } else { slow_path::follow(skb, entry) };
    if finding == Finding::Current
        && entry.shortcut.is_current(hook.generation, hook.now)
        && shortcut::fits(skb, skb.ifindex(), packet, &entry.shortcut)
    {
        let verdict = shortcut::take(skb, packet, config, &flow.rule, &entry.shortcut);
        observe::trace(skb, packet, verdict, Reason(0));
        return Break(verdict);
    }
    Continue(finding)
}
