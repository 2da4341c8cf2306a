//! Counts new flows and drops, and describes them to `shunt monitor` while it listens.

use shunt_common::{
    node::{ConfigFlags, control},
    report::{Counters, Event},
    time,
};

use crate::{
    kernel,
    maps::{self, CONFIG, CONTROL, COUNTERS, EVENTS, PORTS, Table},
};

#[inline(always)]
pub fn counters() -> Option<&'static mut Counters> {
    COUNTERS.find(&0)
}

#[inline(always)]
pub fn increment<const N: usize>(counts: &mut [u64; N], index: u32) {
    if let Some(count) = counts.get_mut(kernel::opaque(index.into()) as usize) {
        *count += 1;
    }
}

/// Counts a drop if the event has a reason, otherwise a new flow.
#[inline(never)]
pub fn event(event: &Event) {
    let (Some(counters), Some(config)) = (counters(), CONFIG.get(0)) else { return };
    if event.reason.0 != 0 {
        increment(&mut counters.drops, event.reason.0.into());
    } else {
        increment(&mut counters.new_flows, event.path.0.into());
        if config.flags.contains(ConfigFlags::COUNT_BY_SERVICE)
            && let Some(port) = maps::find(&PORTS, &event.id)
        {
            kernel::increment_shared(&mut port.new_flows);
        }
    }
    if let Some(&until) = CONTROL.get(control::MONITOR_UNTIL)
        && until != 0
        && time::is_pending(until, maps::now(), control::LONGEST_LEASE)
    {
        // A full ring loses the event, never the packet.
        let _ = EVENTS.output(event, 0);
    }
}
