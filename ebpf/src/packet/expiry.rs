//! Each established flow has a kernel timer that removes it, so the tables cannot fill while the agent is down.

use core::{ffi::c_void, ptr::from_mut};

use aya_ebpf::helpers::generated as helpers;
use shunt_common::{
    flow::{FlowFlags, TIMER_PERIOD, TimedFlow, Tuple},
    time::{self, Ticks},
};

use super::tables;
use crate::{kernel, maps::Table};

const CLOCK_MONOTONIC: u64 = 1;

/// Has the flow whose client entry is at `key` looked at after `delay`. Fails if memory is short.
#[inline(never)]
pub fn arm(key: &Tuple, delay: Ticks) -> bool {
    let Some(table) = tables::established_table(key) else { return false };
    let Some(entry) = table.find(key) else { return false };
    let timer = from_mut(&mut entry.timer).cast();
    // SAFETY: the timer is in a value of `table`, and `expire` has the signature that the kernel calls. A second
    // initialisation is refused, harmlessly.
    unsafe {
        helpers::bpf_timer_init(timer, table.raw(), CLOCK_MONOTONIC);
        helpers::bpf_timer_set_callback(timer, expire as *mut c_void);
    }
    start(entry, delay)
}

#[inline(always)]
fn start(entry: &mut TimedFlow, delay: Ticks) -> bool {
    // SAFETY: the timer is in a map value.
    unsafe { helpers::bpf_timer_start(from_mut(&mut entry.timer).cast(), time::to_nanos(delay), 0) as i32 == 0 }
}

extern "C" fn expire(_: *mut c_void, key: &Tuple, entry: &mut TimedFlow) -> u64 {
    let (key, other) = (*key, entry.flow.rule.to.reversed());
    let now = kernel::now();
    let partner = tables::established(&other).filter(|_| entry.flow.has_partner());
    // A race with its promotion can leave half a flow, which would take requests and translate no replies.
    let is_whole = partner.is_some() || !entry.flow.has_partner();
    let other_half = partner.map_or(entry.flow.half, |partner| {
        partner.rule.flags |= FlowFlags::LONG_LIVED;
        partner.half
    });
    entry.flow.rule.flags |= FlowFlags::LONG_LIVED;
    match entry.flow.timeout(&other_half).saturating_sub(entry.flow.idle(&other_half, now)) {
        left @ 1.. if is_whole => {
            tables::set_hint(&key, now);
            tables::set_hint(&other, now);
            // The coarse clock may lag the timer's.
            start(entry, left.min(TIMER_PERIOD) + 1);
        }
        _ => tables::forget(&key),
    }
    0
}
