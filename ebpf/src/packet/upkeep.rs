//! A program that the agent runs by itself, attached to nothing, so that an idle node frees its expired flows too.

use aya_ebpf::{
    btf_maps::PerCpuArray,
    macros::{btf_map, classifier},
    programs::TcContext,
};
use shunt_common::conntrack::{TCP_QUOTA, UDP_QUOTA};

use crate::{
    conntrack::expiry::Sweep,
    maps::{self, BpfMap},
};

/// The CPU handles no packet meanwhile.
const STEPS: u32 = 256;

#[btf_map(name = "sweep")]
static SWEEP: PerCpuArray<Sweep, 1> = PerCpuArray::new();

/// Returns how many quotas have more to do.
#[classifier]
fn shunt_expire(_: TcContext) -> i32 {
    let Some(sweep) = SWEEP.find(&0) else { return 0 };
    let now = maps::now();
    i32::from(!sweep.expire(TCP_QUOTA, now, STEPS)) + i32::from(!sweep.expire(UDP_QUOTA, now, STEPS))
}
