//! How `shunt drain` has the agent close kube-proxy's ports, so that kube-proxy can open them.
//!
//! The request is a lease, which lapses unless it is renewed. So the ports come back however `drain` ends.

use std::io;

use shunt_common::{
    node::control,
    time::{self, Ticks},
};

use crate::datapath::{Maps, maps};

const LEASE: Ticks = time::seconds(3);

/// Starts the lease, or renews it.
pub fn request(maps: &Maps) -> io::Result<()> {
    maps.control.put(&control::YIELD_PORTS, &maps::now().wrapping_add(LEASE).max(1))
}

pub fn withdraw(maps: &Maps) -> io::Result<()> {
    maps.control.put(&control::YIELD_PORTS, &0)
}

/// Whether the agent should leave the ports to kube-proxy now.
pub fn are_yielded(maps: &Maps) -> io::Result<bool> {
    Ok(maps.read_control(control::DRAINING)? != 0 || is_current(maps.read_control(control::YIELD_PORTS)?, maps::now()))
}

fn is_current(until: Ticks, now: Ticks) -> bool {
    until != 0 && until.wrapping_sub(now) <= LEASE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_lapses_for_good() {
        assert!(is_current(1000 + LEASE, 1000) && is_current(5, u32::MAX));
        assert!(!is_current(1000, 1001) && !is_current(0, u32::MAX));
        // An older `drain` stores 1, with no deadline. The node may have been up for any time.
        assert!(!is_current(1, 1000) && !is_current(1, 3 << 30));
    }
}
