//! How `shunt drain` has the agent close kube-proxy's ports, so that kube-proxy can open them.
//!
//! The request is a lease, which lapses unless it is renewed. So the ports come back however `drain` ends.

use std::io;

use shunt_common::{
    node::control,
    time::{self, Ticks},
};

use crate::datapath::{Maps, kernel::maps};

const LEASE: Ticks = time::seconds(3);

/// Starts the lease, or renews it.
pub fn request(maps: &Maps) -> io::Result<()> {
    maps.control.lease(control::YIELD_PORTS, LEASE)
}

pub fn withdraw(maps: &Maps) -> io::Result<()> {
    maps.control.put(&control::YIELD_PORTS, &0)
}

/// Whether the agent should leave the ports to kube-proxy now.
pub fn are_yielded(maps: &Maps) -> io::Result<bool> {
    Ok(maps.read_control(control::DRAINING)? != 0
        || time::is_pending(maps.read_control(control::YIELD_PORTS)?, maps::now(), LEASE))
}
