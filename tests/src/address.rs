//! Address families, and the pair of addresses that everything in the lab has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The first value for IPv4, the second for IPv6.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    /// The name that Kubernetes uses.
    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }
}

/// One address of each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Addresses {
    pub fn new(v4: &str, v6: &str) -> Self {
        Self { v4: v4.parse().expect("an IPv4 address"), v6: v6.parse().expect("an IPv6 address") }
    }

    pub fn of(self, family: Family) -> IpAddr {
        family.pick(self.v4.into(), self.v6.into())
    }

    /// The addresses that come `steps` after these.
    pub fn plus(self, steps: u32) -> Self {
        Self { v4: (self.v4.to_bits() + steps).into(), v6: (self.v6.to_bits() + u128::from(steps)).into() }
    }
}
