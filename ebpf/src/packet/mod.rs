//! The packet path: TC programs that translate what the socket hooks cannot see.
//!
//! Every packet goes through the same stages: parse, unwrap, find its flow or admit a new one, deliver.

mod admit;
mod conntrack;
mod deliver;
mod dsr;
mod expiry;
mod fragments;
mod icmp;
mod ipsec;
mod nat;
mod open;
mod parse;
mod refuse;
mod sctp;
mod skb;
mod state;
mod tables;

use aya_ebpf::{
    bindings::{TC_ACT_OK, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use aya_log_ebpf::macro_support::{Level, level_enabled};
use shunt_common::{
    Peer,
    flow::{Path, Side},
    report::Reason,
    wire::{ETHERNET_LEN, Proto},
};
use skb::{Skb, Tag};
use state::{Marks, State};

use crate::{
    maps::{self, DEVICES},
    report,
};

/// How a stage ends the packet's way through this program.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
struct Verdict(core::num::NonZeroI32);

impl Verdict {
    /// On to the device's other programs, then the stack.
    const NEXT: Self = Self::new(TC_ACT_UNSPEC);
    const DROP: Self = Self::new(TC_ACT_SHOT);
    const REDIRECT: Self = Self::new(TC_ACT_REDIRECT);
    /// Not the kernel's: the packet is to be turned into a refusal, for the reason in the state.
    const REFUSE: Self = Self::new(100);
    /// Stands for `TC_ACT_OK`, which is zero: on to the stack, past the device's other programs.
    const ACCEPT: Self = Self::new(101);

    #[inline(always)]
    fn code(self) -> i32 {
        if self == Self::ACCEPT { TC_ACT_OK } else { self.0.get() }
    }

    #[expect(clippy::expect_used, reason = "it runs only at compile time")]
    const fn new(code: i32) -> Self {
        Self(core::num::NonZeroI32::new(code).expect("no verdict in use is zero"))
    }
}

/// `Ok` goes on to the next stage.
type Stage = Result<(), Verdict>;

macro_rules! programs {
    ($($name:ident: $ingress:literal, $link_header:expr;)*) => {
        $(#[classifier]
        fn $name(ctx: TcContext) -> i32 {
            run::<$ingress>(Skb::new(ctx), $link_header).code()
        })*
    };
}

programs! {
    shunt_ingress: true, ETHERNET_LEN;
    shunt_egress: false, ETHERNET_LEN;
    shunt_in_l3: true, 0;
    shunt_out_l3: false, 0;
}

/// Run by the agent on each flow that it has copied to a new table, since a copy has no timer.
#[classifier]
fn shunt_arm(ctx: TcContext) -> i32 {
    if let Some(key) = Skb::new(ctx).read(ETHERNET_LEN) {
        expiry::arm(&key, 0);
    }
    0
}

#[inline(always)]
fn run<const INGRESS: bool>(skb: Skb, link_header: u32) -> Verdict {
    let (Some(s), Some(config)) = (State::get(), maps::config()) else { return Verdict::NEXT };
    let side = if INGRESS { Side::INGRESS } else { Side::EGRESS };
    s.begin(side, link_header);
    match skb.take_tag(config.redirect_tag) {
        Some(Tag::ENCAPSULATED) if !INGRESS => s.mark(Marks::ENCAPSULATED_HERE),
        Some(tag) => return deliver::tagged(skb, s, tag),
        // A VLAN's packets are seen again, untagged, on its own device.
        None if skb.has_vlan() => return Verdict::NEXT,
        None => {}
    }
    if let Err(verdict) = parse::packet(skb, s, link_header) {
        return verdict;
    }
    if s.key.dst_port == config.dsr_port
        && s.key.proto == Proto::UDP
        && let Err(verdict) = if INGRESS { dsr::inspect(skb, s) } else { dsr::set_outer_source(skb, s) }
    {
        return verdict;
    }
    // Set again, so that the compiler knows it.
    s.key.side = side;
    if !conntrack::find(skb, s) && !admit::may_concern_us::<INGRESS>(s, config) {
        return Verdict::NEXT;
    }
    serve::<INGRESS>(skb, s)
}

/// Everything that other people's packets do not need.
#[inline(never)]
fn serve<const INGRESS: bool>(skb: Skb, s: &mut State) -> Verdict {
    match maps::find(&DEVICES, &skb.ifindex()) {
        Some(device) => s.device = *device,
        None if s.has(Marks::HAS_RULE) => s.device = Default::default(),
        None => return Verdict::NEXT,
    }
    let mut outcome = conntrack::review(skb, s);
    if outcome.is_ok() && !s.has(Marks::HAS_RULE) {
        outcome = admit::new_flow::<INGRESS>(skb, s);
    }
    s.verdict = outcome.err();
    if INGRESS && s.has(Marks::WRAPPED) && s.verdict != Some(Verdict::NEXT) && dsr::unwrap(skb, s).is_err() {
        return s.drop(skb, Reason::KERNEL_REFUSED);
    }
    let verdict = s.verdict.unwrap_or_else(|| deliver::packet::<INGRESS>(skb, s));
    if level_enabled(Level::Info) {
        trace(skb, s);
    }
    if verdict == Verdict::REFUSE { refuse::packet(skb, s) } else { verdict }
}

/// Costs nothing unless the agent loads the programs with tracing on: the verifier removes it.
#[inline(never)]
fn trace(skb: Skb, s: &State) {
    aya_log_ebpf::info!(
        &skb.context(),
        "device {} side {} protocol {}: [{:i}]:{} > [{:i}]:{} marks {:x} action {} reason {}",
        skb.ifindex(),
        s.key.side.0,
        s.key.proto.0,
        bytemuck::cast::<_, [u8; 16]>(s.key.src),
        s.key.src_port.number(),
        bytemuck::cast::<_, [u8; 16]>(s.key.dst),
        s.key.dst_port.number(),
        s.marks.0,
        s.rule.action.0,
        s.event.reason.0,
    );
}

impl State {
    /// Counts the packet as dropped for `reason`, or as a new flow if there is none.
    #[inline(never)]
    fn report(&mut self, skb: Skb, reason: Reason) {
        let is_new = reason == Reason(0);
        self.event.tuple = self.key;
        self.event.backend = if is_new { self.rule.backend() } else { Peer::default() };
        self.event.id = if self.has(Marks::HAS_FRONTEND) { self.choice.frontend.id } else { 0 };
        self.event.ifindex = skb.ifindex();
        self.event.path = if is_new { self.rule.path } else { Path::STACK };
        self.event.reason = reason;
        report::event(&self.event);
    }

    #[inline(always)]
    fn drop(&mut self, skb: Skb, reason: Reason) -> Verdict {
        self.report(skb, reason);
        Verdict::DROP
    }

    /// Leaves the packet to the stack as it is.
    #[inline(always)]
    fn ignore(&mut self, skb: Skb, reason: Reason) -> Verdict {
        self.report(skb, reason);
        Verdict::NEXT
    }

    #[inline(always)]
    fn refuse(&mut self, reason: Reason) -> Verdict {
        self.event.reason = reason;
        Verdict::REFUSE
    }
}
