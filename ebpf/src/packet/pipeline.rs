//! Takes a packet through the stages. Most packets end here: they are other people's, or their flow has a shortcut.

use core::ops::ControlFlow::{self, Break, Continue};

use shunt_common::{
    conntrack::Entry,
    flow::{Action, Side},
    netfilter::Directive,
    node::Config,
    wire::{ETHER_TYPE_ARP, ETHER_TYPE_V4, ETHER_TYPE_V6, Proto},
};

use super::{
    choose, delegate, fragments,
    frame::Frame,
    headers::{Flags, Packet},
    hook,
    learn::{self, Standing},
    leave, parse, progress, released, remap, shortcut,
    skb::{Skb, Tag},
    slow_path, stages,
    track::{self, Finding},
    tunnel,
    values::Values,
    verdict::Verdict,
};
use crate::{
    conntrack::{filter, table},
    kernel,
    maps::{self, CONFIG},
};

#[inline(always)]
pub fn run<const INGRESS: bool>(skb: Skb, link_len: u32) -> Verdict {
    let Some(config) = CONFIG.get(0) else { return Verdict::NEXT };
    // A second reading, of which the verifier learns nothing. Otherwise it would check all that follows for each tag.
    let unread_tag = if INGRESS { skb.tc_index() } else { 0 };
    let tag = skb.take_tag(config.redirect_tag);
    match tag {
        Some(Tag::ADMITTED) => {}
        Some(Tag::TUNNEL) if !INGRESS => skb.set_directive(Directive::TUNNEL),
        Some(Tag::TUNNEL) => {
            skb.set_directive(Directive::TUNNEL);
            return Verdict::NEXT;
        }
        Some(Tag::REPLAY) if INGRESS && fragments::restore(skb, link_len).is_ok() => {}
        Some(Tag::HEAD | Tag::TAIL) if !INGRESS && stages::cut(skb, link_len, tag == Some(Tag::HEAD)) => {}
        Some(Tag::REPLAY | Tag::HEAD | Tag::TAIL) => return Verdict::DROP,
        Some(tag) => return released::tagged(skb, tag, link_len, INGRESS),
        // A VLAN's packets are seen again, untagged, on its own device.
        None if skb.has_vlan() => return Verdict::NEXT,
        None => {}
    }
    if let Some(serial) = learn::take_serial(skb)
        && !INGRESS
        && link_len != 0
    {
        stages::learn(skb, serial);
    }
    let is_admitted = !INGRESS && is_admitted(skb);
    let (is_v6, glance) = match skb.ether_type() {
        ETHER_TYPE_V4 => (false, glance::<INGRESS, false>(skb, link_len, config)),
        ETHER_TYPE_V6 => (true, glance::<INGRESS, true>(skb, link_len, config)),
        ETHER_TYPE_ARP if link_len != 0 => return stages::respond::<INGRESS>(skb),
        _ => return Verdict::NEXT,
    };
    if let Break(verdict) = glance
        && !is_admitted
    {
        return verdict;
    }
    let Some(values) = Values::get() else { return Verdict::NEXT };
    let (packet, side) = (&mut values.packet, side::<INGRESS>());
    let is_plain = if is_v6 {
        parse::plain::<true>(skb, side, link_len, packet)
    } else {
        parse::plain::<false>(skb, side, link_len, packet)
    };
    if glance == Continue(Needs::Judging) && !stages::judge(skb) {
        return Verdict::DROP;
    }
    if (!is_plain || packet.is_for(config.dsr_port))
        && let Err(verdict) = stages::read(skb)
    {
        let may_be_discovery = verdict == Verdict::NEXT && packet.ip.proto == Proto::ICMP6 && link_len != 0;
        return if may_be_discovery { stages::respond::<INGRESS>(skb) } else { verdict };
    }
    if is_admitted {
        return stages::take_back(skb);
    }
    if INGRESS && Tag::of(unread_tag, config.redirect_tag) == Tag::ADMITTED {
        packet.set(Flags::ADMITTED);
    } else if INGRESS && hook::is_for_another_device(skb) {
        return Verdict::NEXT;
    }
    (values.hook.now, values.hook.generation) = (maps::now_by(config), hook::generation());
    if INGRESS && packet.has(Flags::RETURNED) {
        return stages::deliver_reply(skb);
    }
    let mut entry = find_flow(values);
    let step = match &mut entry {
        Some(entry) => follow::<INGRESS>(skb, config, values, entry),
        None if INGRESS => screen(skb, config, values),
        None => Continue(Finding::Absent),
    };
    match step {
        Break(verdict) => return verdict,
        Continue(finding) => values.finding = finding,
    }
    kernel::barrier();
    if INGRESS {
        return slow_path::arrive(skb);
    }
    match slow_path::leave(skb) {
        Verdict::NEXT if tunnel::may_be_reply(&values.packet.tuple) => stages::send_back(skb),
        verdict => verdict,
    }
}

/// Also clears a directive that has served: a qdisc would go by it, and a tunnel's outer packet inherit it.
#[inline(always)]
fn is_admitted(skb: Skb) -> bool {
    let directive = skb.directive();
    if !directive.is_ours() {
        return false;
    }
    let is_admitted = directive.has(Directive::ADMITTED);
    if !is_admitted && !matches!(directive, Directive::TUNNEL | Directive::ENCAPSULATED) {
        skb.set_directive(Directive(0));
    }
    is_admitted
}

#[inline(always)]
const fn side<const INGRESS: bool>() -> Side {
    if INGRESS { Side::INGRESS } else { Side::EGRESS }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Needs {
    Reading,
    /// It may end a connection with shortcuts. Judged from one place, it costs the verifier least.
    Judging,
}

/// Breaks for other people's packets, and for those that take a learnt shortcut.
///
/// It parses into registers, so that only the fields which these tests need are read.
#[inline(always)]
fn glance<const INGRESS: bool, const V6: bool>(
    skb: Skb,
    link_len: u32,
    config: &Config,
) -> ControlFlow<Verdict, Needs> {
    let packet = &mut Packet::blank();
    if !parse::plain::<V6>(skb, side::<INGRESS>(), link_len, packet) {
        return Continue(Needs::Reading);
    }
    let digest = packet.tuple.digest();
    let standing = if INGRESS { learn::count(packet, digest) } else { Standing::Quiet };
    if INGRESS && progress::follow(packet, digest) {
        return Continue(Needs::Judging);
    }
    if filter::may_have(&packet.tuple) || packet.is_for(config.dsr_port) {
        return Continue(Needs::Reading);
    }
    if !INGRESS {
        learn::notice_close(packet);
        let may_concern_us = leave::may_concern_us(skb, packet, config) || tunnel::may_be_reply(&packet.tuple);
        return if may_concern_us { Continue(Needs::Reading) } else { Break(Verdict::NEXT) };
    }
    let may_be_for_frontend = choose::may_be_for_frontend(packet, config);
    if link_len != 0 {
        if standing == Standing::Learnt {
            let verdict = shortcut::take_learnt::<V6>(skb, config, digest);
            if verdict != Verdict::NEXT {
                return Break(verdict);
            }
        }
        if standing != Standing::Quiet {
            stages::sight(skb);
        }
    }
    if may_be_for_frontend || remap::may_be_claimed_arriving(packet) {
        Continue(Needs::Reading)
    } else {
        Break(Verdict::NEXT)
    }
}

/// Finds the packet's entry, and copies it to `values.flow`.
#[inline(always)]
fn find_flow(Values { packet, flow, .. }: &mut Values) -> Option<&'static mut Entry> {
    let entry = filter::may_have(&packet.tuple).then(|| table::find(&packet.tuple))??;
    flow.copy_from(&packet.tuple, entry).then_some(entry)
}

/// For an arriving packet with no flow. Breaks unless it needs a backend, or may need another port.
#[inline(always)]
fn screen(
    skb: Skb,
    config: &Config,
    Values { packet, hook, selection, .. }: &mut Values,
) -> ControlFlow<Verdict, Finding> {
    if packet.has(Flags::ENCAPSULATED) {
        return Continue(Finding::Absent);
    }
    let may_be_for_frontend = choose::may_be_for_frontend(packet, config);
    let has_backend = may_be_for_frontend && delegate::as_before(skb, packet, config, hook.now, &mut selection.recent);
    if may_be_for_frontend && !has_backend && choose::is_for_frontend(&packet.tuple, config) {
        return Continue(Finding::Absent);
    }
    if packet.is_syn() {
        delegate::masquerade_stranger(skb, &packet.tuple);
        if skb.priority() == 0 {
            skb.set_directive(Directive::PASS);
        }
    }
    if !has_backend && remap::may_be_claimed_arriving(packet) {
        Continue(Finding::Absent)
    } else {
        Break(Verdict::NEXT)
    }
}

/// Breaks if the packet has taken its flow's shortcut, or has gone to netfilter.
#[inline(always)]
fn follow<const INGRESS: bool>(
    skb: Skb,
    config: &Config,
    values: &mut Values,
    entry: &mut Entry,
) -> ControlFlow<Verdict, Finding> {
    let Values { packet, hook, flow, .. } = values;
    // A datagram that named a departed backend would leave the kernel an entry for it, after the agent's sweep.
    let is_checked = packet.tuple.proto != Proto::UDP || entry.epoch == config.epoch;
    if INGRESS && is_checked && delegate::must_ask_again(packet, flow, hook.now) && stages::ask_again(skb) {
        return Break(Verdict::NEXT);
    }
    let is_quiet = track::follow_quietly(skb.ifindex(), packet, config, hook.now, entry);
    let finding = if is_quiet { Finding::Current } else { stages::follow(skb, entry) };
    if finding != Finding::Current {
        return Continue(finding);
    }
    if INGRESS && flow.rule.is_way_back() {
        if !tunnel::keeps_way_back(packet, &flow.rule) {
            return Continue(Finding::Over);
        }
        packet.set(Flags::HAS_WAY_BACK);
    }
    if INGRESS && flow.rule.action == Action::COUNT {
        return screen(skb, config, values);
    }
    stages::take_own(skb).map_or(Continue(finding), Break)
}
