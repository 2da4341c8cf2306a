//! The stages that only some packets need, in their order.
//!
//! The `extern` functions are global, so the verifier checks each once, not once for every way that leads to it. They
//! can take only the context, numbers and pointers that may be null, and so find the other values themselves. On a
//! kernel without BTF the agent makes them static, and knows them by their parameter `context`.

use aya_ebpf::bindings::__sk_buff;
use shunt_common::{conntrack::Entry, report::Reason};

use super::{
    admit, decapsulate, forward, fragments,
    headers::Flags,
    neighbour, observe, parse, reject,
    review::{self, Outcome},
    rewrite, send,
    shortcut::{self, Delivery},
    skb::Skb,
    stop::{Staged, Stop},
    track::{self, Finding},
    values::Values,
    verdict::Verdict,
};
use crate::{conntrack::table, kernel, maps::CONFIG};

macro_rules! global {
    ($(fn $name:ident($skb:ident, $values:pat_param $(, $argument:ident: $kind:ty)*) $body:block)*) => {
        $(#[unsafe(no_mangle)]
        #[inline(never)]
        extern "C" fn $name(context: *mut __sk_buff $(, $argument: $kind)*) -> u32 {
            let $skb = Skb::from_raw(kernel::used(context));
            let Some($values) = Values::get() else { return Stop::PASS.into_word() };
            $body
        })*
    };
}

global! {
    fn shunt_read(skb, values) {
        Stop::encode(read_all(skb, values))
    }

    fn shunt_follow(skb, Values { packet, hook, event, .. }, entry: *mut Entry) {
        // SAFETY: it is null or a reference.
        let found = unsafe { entry.as_mut() };
        found.map_or(Finding::Foreign, |entry| track::follow(skb, packet, hook.now, entry, event)) as u32
    }

    fn shunt_introduce(skb, Values { packet, event, .. }) {
        observe::socket_address(skb, packet, event);
        0
    }

    fn shunt_neighbour(skb, Values { exchange, .. }, is_ingress: u32) {
        neighbour::respond(skb, is_ingress != 0, exchange).0.cast_unsigned()
    }

    fn shunt_review(_skb, Values { packet, hook, flow, admission, .. }, finding: u32) {
        let outcome = review::flow(packet, flow, Finding::from_word(finding), &mut admission.choice, hook.now);
        Stop::encode(outcome.map(|outcome| admission.previous = outcome))
    }

    fn shunt_plan_in(skb, Values { packet, hook, flow, admission, .. }) {
        Stop::encode(admit::plan::<true>(skb, packet, hook, admission, flow))
    }

    fn shunt_plan_out(skb, Values { packet, hook, flow, admission, .. }) {
        Stop::encode(admit::plan::<false>(skb, packet, hook, admission, flow))
    }

    fn shunt_open(skb, Values { packet, hook, flow, admission, event, .. }) {
        let is_new = admit::open(skb, packet, hook, admission, flow);
        Stop::encode(is_new.map(|is_new| if is_new { observe::new_flow(skb, packet, &flow.rule, flow.service, event) }))
    }

    fn shunt_rewrite_in(skb, values) {
        Stop::encode(prepare::<true>(skb, values))
    }

    fn shunt_rewrite_out(skb, values) {
        Stop::encode(prepare::<false>(skb, values))
    }

    fn shunt_remember(skb, Values { packet, hook, flow, forwarding, .. }, entry: *mut Entry, verdict: i32) {
        // SAFETY: it is null or a reference.
        if let Some((entry, config)) = unsafe { entry.as_mut() }.zip(CONFIG.get(0)) {
            shortcut::remember(skb, config, &Delivery { packet, hook, flow, forwarding }, Verdict(verdict), entry);
        }
        0
    }

    fn shunt_give_up(skb, values, stop: u32) {
        let stop = Stop::decode(stop).err().unwrap_or(Stop::PASS);
        let verdict = give_up(skb, values, stop);
        observe::trace(skb, &values.packet, verdict, stop.reason());
        verdict.0.cast_unsigned()
    }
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
        if packet.is_ingress() && CONFIG.get(0).is_some_and(|config| packet.is_for(config.dsr_port)) {
            decapsulate::inspect(skb, packet)?;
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

/// Tells a monitor the address of the socket that sent the packet, if it is waiting for that.
#[inline(always)]
pub fn introduce(skb: Skb) {
    shunt_introduce(skb.raw());
}

/// For ARP and neighbour discovery.
#[inline(always)]
pub fn respond<const INGRESS: bool>(skb: Skb) -> Verdict {
    Verdict(shunt_neighbour(skb.raw(), INGRESS.into()).cast_signed())
}

/// `finding` is what the packet showed of its flow, if it has an `entry`. A frame of its own would overflow the stack.
#[inline(always)]
pub fn serve<const INGRESS: bool>(skb: Skb, entry: Option<&mut Entry>, finding: Finding) -> Verdict {
    let Some(values) = Values::get() else { return Verdict::NEXT };
    if !values.hook.read_device(skb) && entry.is_none() {
        return Verdict::NEXT;
    }
    match deliver::<INGRESS>(skb, values, finding) {
        Ok(verdict) => {
            let is_kept = values.admission.previous == Outcome::Kept;
            if let Some(entry) = if is_kept { entry } else { table::find(&values.packet.tuple) } {
                shunt_remember(skb.raw(), entry, verdict.0);
            }
            observe::trace(skb, &values.packet, verdict, Reason(0));
            verdict
        }
        Err(Stop::PASS) => Verdict::NEXT,
        Err(stop) => Verdict(shunt_give_up(skb.raw(), stop.into_word()).cast_signed()),
    }
}

#[inline(always)]
fn deliver<const INGRESS: bool>(skb: Skb, values: &mut Values, finding: Finding) -> Staged<Verdict> {
    let context = skb.raw();
    (values.admission.choice.frontend.id, values.admission.previous) = (0, Outcome::Absent);
    if finding != Finding::Absent {
        Stop::decode(shunt_review(context, finding as u32))?;
    }
    if values.admission.previous != Outcome::Kept {
        Stop::decode(if INGRESS { shunt_plan_in(context) } else { shunt_plan_out(context) })?;
    }
    // An unanswered flow is kept after all if the plan finds no better backend.
    if values.admission.previous != Outcome::Kept {
        Stop::decode(shunt_open(context))?;
    }
    Stop::decode(if INGRESS { shunt_rewrite_in(context) } else { shunt_rewrite_out(context) })?;
    let Values { packet, hook, flow, forwarding, .. } = values;
    send::packet::<INGRESS>(skb, packet, hook, flow, forwarding)
}

/// Finds where the packet goes, and rewrites it for that.
#[inline(always)]
fn prepare<const INGRESS: bool>(skb: Skb, Values { packet, hook, flow, forwarding, clamp, .. }: &mut Values) -> Staged {
    if INGRESS && packet.has(Flags::OVERTAKEN) {
        fragments::replay(skb, packet);
    }
    if INGRESS && packet.has(Flags::ENCAPSULATED) {
        decapsulate::strip(skb, packet)?;
    }
    forward::plan::<INGRESS>(skb, packet, hook, &flow.rule, forwarding)?;
    Ok(rewrite::packet::<INGRESS>(skb, packet, &flow.rule, forwarding, clamp)?)
}

#[inline(always)]
fn give_up(skb: Skb, Values { packet, hook, admission, answer, event, .. }: &mut Values, stop: Stop) -> Verdict {
    observe::not_served(skb, packet, admission.choice.frontend.id, stop.reason(), event);
    if !stop.is_reject() {
        return if stop.is_drop() { Verdict::DROP } else { Verdict::NEXT };
    }
    let has_outer_headers = packet.ip.l3 != packet.link_len;
    if has_outer_headers && decapsulate::strip(skb, packet).is_err() {
        return Verdict::DROP;
    }
    reject::packet(skb, packet, hook, stop, answer)
}
