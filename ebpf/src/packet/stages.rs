//! The stages that only some packets need, as functions that the programs can call.
//!
//! The `extern` functions are global, so the verifier checks each once, not once for every way that leads to it. They
//! can take only the context, numbers and pointers that may be null, and so find the other values themselves. On a
//! kernel without BTF the agent makes them static, and knows them by their parameter `context`.
//!
//! A static function is checked again for each state of its caller's registers. So the stages hand on their results in
//! the [`Values`], which the verifier does not follow, and all ways to a stage look alike to it.

use aya_ebpf::bindings::__sk_buff;
use shunt_common::{
    conntrack::Entry,
    flow::{Action, FlowFlags, Side},
    policy::packet::Carrier,
    report::Reason,
    wire::{ETHERNET_LEN, Proto},
};

use super::{
    admit,
    choose::{self, Chosen},
    decapsulate, delegate, forward, fragments,
    frame::Refused,
    headers::{Flags, Packet},
    learn, leave, nat, neighbour, observe, parse, progress, reject, remap,
    review::{self, Outcome},
    rewrite,
    shortcut::{self, Delivery},
    skb::Skb,
    split,
    stop::{Staged, Stop},
    track::{self, Finding},
    tunnel,
    values::Values,
    verdict::Verdict,
};
use crate::{
    conntrack::{open::FirstPort, table},
    kernel,
    maps::{BpfMap, CONFIG, RECENT},
};

macro_rules! global {
    ($(fn $name:ident($skb:ident, $values:pat_param $(, $argument:ident: $kind:ty)*) $body:block)*) => {
        $(#[unsafe(no_mangle)]
        #[inline(never)]
        pub extern "C" fn $name(context: *mut __sk_buff $(, $argument: $kind)*) -> u32 {
            let $skb = Skb::from_raw(kernel::used(context));
            let Some(all) = Values::get() else { return Stop::PASS.into_word() };
            let word = {
                let $values = &mut *all;
                $body
            };
            all.hide(word)
        })*
    };
}

global! {
    fn shunt_read(skb, values) {
        done(read_all(skb, values))
    }

    fn shunt_neighbour(skb, Values { exchange, .. }, is_ingress: u32) {
        neighbour::respond(skb, is_ingress != 0, exchange).0.cast_unsigned()
    }

    fn shunt_ask_again(skb, Values { packet, hook, flow, selection, .. }) {
        delegate::ask_again(skb, packet, flow, hook.now, &mut selection.recent).into()
    }

    fn shunt_take_back(skb, Values { packet, probe, selection, .. }) {
        leave::take_back(skb, packet, probe, &mut selection.recent).0.cast_unsigned()
    }

    fn shunt_follow(skb, Values { packet, hook, way_back, event, .. }, entry: *mut Entry) {
        // SAFETY: it is null or a reference.
        let found = unsafe { entry.as_mut() };
        found.map_or(Finding::Foreign, |entry| track::follow(skb, packet, hook.now, entry, (way_back, event))) as u32
    }

    fn shunt_review(_skb, Values { packet, flow, selection, finding, previous, .. }) {
        done(review::flow(packet, flow, *finding, &mut selection.choice).map(|outcome| *previous = outcome))
    }

    fn shunt_choose(skb, Values { packet, hook, selection, event, .. }) {
        let chosen = choose::backend(skb, packet, hook, selection, event);
        done(chosen.map(|chosen| selection.chosen = chosen))
    }

    fn shunt_way(skb, Values { packet, hook, selection, .. }) {
        done(choose::way(skb, packet, hook, selection))
    }

    fn shunt_delegate(skb, values) {
        done(hand_to_netfilter(skb, values))
    }

    fn shunt_unwrap(skb, Values { packet, .. }) {
        done(unwrap(skb, packet))
    }

    fn shunt_draft(skb, Values { packet, previous, selection, draft, .. }) {
        admit::begin(skb, packet, draft);
        admit::aim(packet, selection, draft);
        if *previous == Outcome::Contested {
            draft.first_port = FirstPort::Random;
        }
        0
    }

    fn shunt_leave(skb, Values { packet, hook, probe, draft, clamp, event, .. }) {
        done(CONFIG.get(0).ok_or(Stop::PASS).and_then(|config| {
            leave::note_kernels_flow(skb, packet, config, hook.now, probe);
            leave::hear_answer(skb, packet, config, clamp, event)?;
            remap::draft_leaving(skb, packet, hook, probe, draft)
        }))
    }

    fn shunt_remap(skb, Values { packet, hook, selection, probe, draft, .. }) {
        selection.way.carrier = Carrier::Shunt;
        done(remap::draft_arriving(skb, packet, hook, probe, draft))
    }

    fn shunt_open(skb, Values { packet, hook, flow, draft, event, .. }) {
        let is_new = admit::open(skb, packet, hook.now, draft, flow);
        if is_new == Ok(true) && flow.rule.path.is_to_frontend() && flow.rule.action != Action::COUNT {
            observe::new_flow(skb, packet, &table::backend_of(&draft.original), flow.rule.path, event);
        }
        done(is_new.map(drop))
    }

    fn shunt_rewrite_in(skb, values) {
        done(prepare::<true>(skb, values))
    }

    fn shunt_rewrite_out(skb, values) {
        done(prepare::<false>(skb, values))
    }

    fn shunt_take_own(skb, Values { packet, hook, flow, .. }) {
        let found = CONFIG.get(0).zip(shortcut::find_own((skb, skb.ifindex()), packet, &flow.rule, hook.now));
        found.map_or(Stop::PASS.into_word(), |(config, shortcut)| {
            let verdict = shortcut::take_own(skb, packet, config, &flow.rule, shortcut);
            observe::trace(skb, packet, verdict, Reason(0));
            verdict.0.cast_unsigned() << 1
        })
    }

    fn shunt_remember(skb, Values { packet, hook, flow, forwarding, shortcut, .. }) {
        shortcut::remember(skb, &Delivery { packet, hook, flow, forwarding }, shortcut);
        0
    }

    fn shunt_sight(skb, Values { packet, .. }) {
        if parse::any_plain(skb, Side::INGRESS, ETHERNET_LEN, packet) {
            learn::sight(skb, packet);
        }
        0
    }

    fn shunt_learn(skb, Values { packet, .. }, serial: u32) {
        if let Some(config) = CONFIG.get(0) && parse::any_plain(skb, Side::EGRESS, ETHERNET_LEN, packet) {
            learn::conclude(skb, packet, config, serial);
        }
        0
    }

    fn shunt_judge(skb, Values { packet, selection, event, .. }) {
        let outcome = progress::judge(skb, packet, &mut selection.choice);
        outcome.inspect_err(|stop| observe::not_served(skb, packet, 0, stop.reason(), event)).is_err().into()
    }

    fn shunt_cut(skb, _, link_len: u32, is_head: u32) {
        split::cut(skb, link_len, is_head != 0).is_err().into()
    }

    fn shunt_send_back(skb, Values { packet, hook, flow, forwarding, .. }) {
        sent(tunnel::send_back(skb, packet, hook.now, &mut flow.rule, forwarding))
    }

    fn shunt_deliver_reply(skb, Values { packet, hook, forwarding, .. }) {
        sent(tunnel::deliver(skb, packet, hook.now, forwarding))
    }

    fn shunt_give_up(skb, values) {
        let stop = Stop::decode(values.word).err().unwrap_or(Stop::PASS);
        let verdict = give_up(skb, values, stop);
        observe::trace(skb, &values.packet, verdict, stop.reason());
        verdict.0.cast_unsigned()
    }
}

#[inline(always)]
fn done(outcome: Staged) -> u32 {
    outcome.map_or_else(Stop::into_word, |()| 0)
}

#[inline(always)]
fn sent(outcome: Staged<Verdict>) -> u32 {
    done(outcome.and_then(|verdict| if verdict == Verdict::REDIRECT { Ok(()) } else { Err(Refused.into()) }))
}

/// The verdict on a packet for which a stage has returned [`sent`].
#[inline(always)]
fn verdict_on(skb: Skb, word: u32) -> Verdict {
    match (Stop::decode(word), Values::get()) {
        (Ok(()), _) => Verdict::REDIRECT,
        (Err(stop), Some(values)) if stop != Stop::PASS => {
            (values.word, values.selection.choice.frontend.id) = (word, 0);
            Verdict(shunt_give_up(skb.raw()).cast_signed())
        }
        _ => Verdict::NEXT,
    }
}

#[inline(always)]
pub fn send_back(skb: Skb) -> Verdict {
    verdict_on(skb, shunt_send_back(skb.raw()))
}

/// Returns whether it could.
#[inline(always)]
pub fn cut(skb: Skb, link_len: u32, is_head: bool) -> bool {
    shunt_cut(skb.raw(), link_len, is_head.into()) == 0
}

/// `None` if the flow in `values` has no shortcut.
#[inline(always)]
pub fn take_own(skb: Skb) -> Option<Verdict> {
    let word = shunt_take_own(skb.raw());
    Stop::decode(word).ok().map(|()| Verdict(word.cast_signed() >> 1))
}

#[inline(always)]
pub fn deliver_reply(skb: Skb) -> Verdict {
    verdict_on(skb, shunt_deliver_reply(skb.raw()))
}

/// Makes the `Packet` describe what conntrack goes by: the inner packet, with its datagram's ports.
#[inline(always)]
pub fn read(skb: Skb) -> Result<(), Verdict> {
    Stop::decode(shunt_read(skb.raw())).map_err(|stop| if stop.is_drop() { Verdict::DROP } else { Verdict::NEXT })
}

#[inline(always)]
fn read_all(skb: Skb, Values { packet, event, .. }: &mut Values) -> Staged {
    let mut read = || {
        if !packet.has(Flags::PLAIN) {
            parse::headers(skb, packet)?;
        }
        if CONFIG.get(0).is_some_and(|config| packet.is_for(config.dsr_port)) {
            if packet.is_ingress() { decapsulate::inspect(skb, packet) } else { leave::screen_tunnel(skb, packet) }?;
        }
        if packet.has(Flags::FRAGMENT) { fragments::complete(skb, packet) } else { Ok(()) }
    };
    let outcome = read();
    if let Err(stop) = outcome
        && stop != Stop::PASS
    {
        observe::not_served(skb, packet, 0, stop.reason(), event);
    }
    outcome
}

/// Records a packet that may change its flow's state.
#[inline(always)]
pub fn follow(skb: Skb, entry: &mut Entry) -> Finding {
    Finding::from_word(shunt_follow(skb.raw(), entry))
}

/// Returns whether the packet has gone to netfilter.
#[inline(always)]
pub fn ask_again(skb: Skb) -> bool {
    shunt_ask_again(skb.raw()) != 0
}

#[inline(always)]
pub fn sight(skb: Skb) {
    shunt_sight(skb.raw());
}

#[inline(always)]
pub fn learn(skb: Skb, serial: u32) {
    shunt_learn(skb.raw(), serial);
}

/// Returns whether the packet may go on.
#[inline(always)]
pub fn judge(skb: Skb) -> bool {
    shunt_judge(skb.raw()) != 1
}

#[inline(always)]
pub fn take_back(skb: Skb) -> Verdict {
    Verdict(shunt_take_back(skb.raw()).cast_signed())
}

/// For ARP and neighbour discovery.
#[inline(always)]
pub fn respond<const INGRESS: bool>(skb: Skb) -> Verdict {
    Verdict(shunt_neighbour(skb.raw(), INGRESS.into()).cast_signed())
}

#[inline(always)]
fn hand_to_netfilter(skb: Skb, Values { packet, hook, selection, clamp, event, .. }: &mut Values) -> Staged {
    let is_decapsulated = packet.has(Flags::ENCAPSULATED);
    if is_decapsulated {
        unwrap(skb, packet)?;
    }
    if packet.has(Flags::RELATED) {
        return Ok(());
    }
    if packet.has(Flags::TUNNELLED) && packet.is_syn() {
        clamp.apply(skb, packet, skb.ifindex())?;
    }
    // The entry node has chosen for a decapsulated flow, but it is new here too.
    let arrives_first = is_decapsulated
        && packet.has(Flags::OPENS)
        && (packet.tuple.proto == Proto::TCP || RECENT.find(&packet.tuple).is_none());
    delegate::flow(skb, packet, hook.now, selection)?;
    if arrives_first || selection.chosen == Chosen::Now && selection.way.carrier == Carrier::Netfilter {
        observe::new_flow(skb, packet, selection.choice.member_key(), selection.way.path, event);
    }
    Ok(())
}

/// Sends in again the fragments that overtook this one, and takes any outer headers off.
#[inline(always)]
fn unwrap(skb: Skb, packet: &mut Packet) -> Staged {
    if packet.has(Flags::OVERTAKEN) {
        fragments::replay(skb, packet);
    }
    if packet.has(Flags::ENCAPSULATED) {
        decapsulate::strip(skb, packet)?;
    }
    Ok(())
}

/// Finds where the packet goes, and rewrites it for that.
#[inline(always)]
fn prepare<const INGRESS: bool>(
    skb: Skb,
    Values { packet, hook, flow, forwarding, clamp, event, .. }: &mut Values,
) -> Staged {
    forward::plan::<INGRESS>(skb, packet, hook, &flow.rule, forwarding)?;
    if flow.rule.has(FlowFlags::CONTESTED) {
        // As it is, the client's RST would end the connection that owns the tuple. With no RST, a conntrack on the way
        // would keep the handshake, and refuse the tuple's next one. Only such a handshake ends at number zero.
        nat::set_seq(skb, packet, 0)?;
        observe::not_served(skb, packet, 0, Reason::PORT_CONTESTED, event);
    }
    Ok(rewrite::packet::<INGRESS>(skb, packet, &flow.rule, forwarding, clamp)?)
}

#[inline(always)]
fn give_up(skb: Skb, Values { packet, hook, selection, answer, event, .. }: &mut Values, stop: Stop) -> Verdict {
    observe::not_served(skb, packet, selection.choice.frontend.id, stop.reason(), event);
    if !stop.is_reject() {
        return if stop.is_drop() { Verdict::DROP } else { Verdict::NEXT };
    }
    let has_outer_headers = packet.ip.l3 != packet.link_len;
    if has_outer_headers && decapsulate::strip(skb, packet).is_err() {
        return Verdict::DROP;
    }
    reject::packet(skb, packet, hook, stop, answer)
}
