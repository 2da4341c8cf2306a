//! Takes a packet that the pipeline could not finish with through the [`stages`], in their order.

use shunt_common::{flow::Action, netfilter::Directive, policy::packet::Carrier, report::Reason, service::Algorithm};

use super::{
    choose::Chosen,
    headers::Flags,
    observe, released,
    review::Outcome,
    send,
    skb::Skb,
    stages,
    stop::{Staged, Stop},
    track::{self, Finding},
    values::Values,
    verdict::Verdict,
};
use crate::{conntrack::filter, kernel};

/// Follows `values.finding`. A frame of its own would overflow the stack.
#[inline(always)]
pub fn arrive(skb: Skb) -> Verdict {
    let Some(values) = Values::get() else { return Verdict::NEXT };
    if !values.hook.read_device(skb) && values.finding == Finding::Absent {
        return Verdict::NEXT;
    }
    let outcome = review(skb, values).and_then(|()| find_carrier(skb, values));
    finish::<true>(skb, values, outcome)
}

#[inline(always)]
pub fn leave(skb: Skb) -> Verdict {
    let Some(values) = Values::get() else { return Verdict::NEXT };
    if !filter::may_have_any() {
        // It only listens for answers.
        let outcome = Stop::decode(stages::shunt_leave(skb.raw()));
        return if outcome.is_err_and(Stop::is_drop) { Verdict::DROP } else { Verdict::NEXT };
    }
    values.hook.read_device(skb);
    let outcome = review(skb, values).and_then(|()| {
        if values.previous == Outcome::Kept {
            return Ok(());
        }
        Stop::decode(stages::shunt_leave(skb.raw()))?;
        Stop::decode(stages::shunt_open(skb.raw()))
    });
    finish::<false>(skb, values, outcome)
}

#[inline(always)]
fn review(skb: Skb, values: &mut Values) -> Staged {
    (values.selection.choice.frontend.id, values.previous) = (0, Outcome::Absent);
    let outcome =
        if values.finding == Finding::Absent { Ok(()) } else { Stop::decode(stages::shunt_review(skb.raw())) };
    kernel::barrier();
    outcome
}

/// Leaves in `values.flow` the flow by which shunt carries an arriving packet. Stops with [`Stop::PASS`] if netfilter
/// carries it.
#[inline(always)]
fn find_carrier(skb: Skb, values: &mut Values) -> Staged {
    let context = skb.raw();
    if values.previous == Outcome::Kept && values.flow.rule.action != Action::COUNT {
        return Ok(());
    }
    match choose_backend(skb, values) {
        Ok(()) => draft_for_backend(skb, values),
        Err(stop) if stop == Stop::PASS => Stop::decode(stages::shunt_remap(context)),
        stopped => stopped,
    }?;
    kernel::barrier();
    if values.packet.has(Flags::RELATED) {
        // An ICMP error follows its flow's hash, but is no reason to remember the flow.
        values.flow.rule = values.draft.original.rule;
        return Ok(());
    }
    let opened = Stop::decode(stages::shunt_open(context));
    // A flow that could not be counted is served all the same.
    if values.selection.way.carrier == Carrier::Netfilter { Err(Stop::PASS) } else { opened }
}

/// Hands the packet to netfilter, if that carries it. Stops with [`Stop::PASS`] if shunt's conntrack needs no flow.
#[inline(always)]
fn draft_for_backend(skb: Skb, Values { packet, selection, .. }: &mut Values) -> Staged {
    let context = skb.raw();
    Stop::decode(stages::shunt_way(context))?;
    let is_delegated = match selection.way.carrier {
        Carrier::Netfilter => true,
        Carrier::ShuntIfAdmitted => !packet.has(Flags::ADMITTED.or(Flags::RELATED)),
        Carrier::Shunt => false,
    };
    if is_delegated {
        Stop::decode(stages::shunt_delegate(context))?;
        let compares_loads = selection.choice.frontend.algorithm == Algorithm::LEAST_CONNECTIONS;
        let is_counted =
            compares_loads && selection.chosen == Chosen::Now && selection.way.carrier == Carrier::Netfilter;
        let needs_way_back = packet.has(Flags::TUNNELLED) && !packet.has(Flags::HAS_WAY_BACK.or(Flags::RELATED));
        if !(is_counted || needs_way_back) {
            return Err(Stop::PASS);
        }
    }
    stages::shunt_draft(context);
    Ok(())
}

#[inline(always)]
fn choose_backend(skb: Skb, Values { packet, .. }: &Values) -> Staged {
    match Stop::decode(stages::shunt_choose(skb.raw())) {
        // A connection outlives its backend's place in the Service, and the kernel's conntrack knows it.
        Err(stop) if stop.reason() == Reason::DSR_NO_SUCH_BACKEND && !packet.has(Flags::OPENS) => {
            Stop::decode(stages::shunt_unwrap(skb.raw()))?;
            skb.set_directive(Directive::DROP);
            Err(Stop::PASS)
        }
        chosen => chosen,
    }
}

/// Sends the packet by `values.flow`, unless a stage has stopped it.
#[inline(always)]
fn finish<const INGRESS: bool>(skb: Skb, values: &mut Values, outcome: Staged) -> Verdict {
    // A closure would get a frame of its own, for which the stack of Linux 6.1 has no room.
    let delivered = match outcome {
        Ok(()) => deliver_and_remember::<INGRESS>(skb, values),
        Err(stop) => Err(stop),
    };
    match delivered {
        Err(stop) if stop != Stop::PASS => {
            values.word = stop.into_word();
            Verdict(stages::shunt_give_up(skb.raw()).cast_signed())
        }
        _ => {
            let verdict = delivered.unwrap_or(Verdict::NEXT);
            observe::trace(skb, &values.packet, verdict, Reason(0));
            verdict
        }
    }
}

#[inline(always)]
fn deliver_and_remember<const INGRESS: bool>(skb: Skb, values: &mut Values) -> Staged<Verdict> {
    let Values { packet, flow, previous, .. } = values;
    if INGRESS && *previous == Outcome::Kept && flow.rule.action == Action::ROUTE && !flow.rule.is_reply() {
        track::follow_router(skb, packet);
    }
    let verdict = deliver::<INGRESS>(skb, values)?;
    if verdict == Verdict::REDIRECT {
        stages::shunt_remember(skb.raw());
    }
    Ok(verdict)
}

#[inline(always)]
fn deliver<const INGRESS: bool>(skb: Skb, values: &mut Values) -> Staged<Verdict> {
    if INGRESS {
        Stop::decode(stages::shunt_unwrap(skb.raw()))?;
    }
    Stop::decode(if INGRESS { stages::shunt_rewrite_in(skb.raw()) } else { stages::shunt_rewrite_out(skb.raw()) })?;
    let Values { packet, hook, flow, forwarding, .. } = values;
    if matches!(forwarding.action, Action::ROUTE | Action::RETURN | Action::ENCAPSULATE) {
        send::packet::<INGRESS>(skb, packet, flow, forwarding)
    } else {
        released::send::<INGRESS>(skb, packet, hook, flow, forwarding)
    }
}
