//! What the stages hand on. The stack is too small for it, and the verifier does not follow a map's values.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use shunt_common::{flow::Tuple, report::Event};

use super::{
    choose::Selection,
    forward::Forwarding,
    headers::Packet,
    hook::Hook,
    mss,
    neighbour::Exchange,
    reject::Answer,
    track::{Flow, WayBack},
};
use crate::{conntrack::open::Draft, maps::Table};

#[repr(C)]
pub struct Values {
    pub packet: Packet,
    pub hook: Hook,
    pub flow: Flow,
    pub way_back: WayBack,
    pub selection: Selection,
    /// A tuple to ask a map about.
    pub probe: Tuple,
    pub draft: Draft,
    pub forwarding: Forwarding,
    pub clamp: mss::Clamp,
    pub answer: Answer,
    pub event: Event,
    pub exchange: Exchange,
}

/// A TC program is not preempted, so one set for each CPU will do.
#[btf_map(name = "values")]
static VALUES: PerCpuArray<Values, 1> = PerCpuArray::new();

impl Values {
    #[inline(always)]
    pub fn get() -> Option<&'static mut Self> {
        VALUES.find(&0)
    }
}
