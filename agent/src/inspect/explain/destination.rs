//! The address that `explain` is asked about.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use shunt_common::wire::Proto;

use crate::inspect::names;

#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub address: SocketAddr,
    pub proto: Proto,
}

pub fn destination(text: &str) -> Result<Destination> {
    let (address, proto) = text.split_once('/').unwrap_or((text, "tcp"));
    let mut address: SocketAddr =
        address.parse().ok().context("expected an IP address and a port, such as 10.96.0.1:443 or [fd00::1]:53/udp")?;
    address.set_ip(address.ip().to_canonical());
    Ok(Destination { address, proto: names::protocol(proto)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_an_address_a_port_and_perhaps_a_protocol() {
        let read = |text| destination(text).map(|to| format!("{}/{:?}", to.address, to.proto)).ok();
        assert_eq!(read("10.96.0.1:443").unwrap(), "10.96.0.1:443/TCP");
        assert_eq!(read("[fd00::1]:53/Udp").unwrap(), "[fd00::1]:53/UDP");
        assert_eq!(read("[::ffff:10.0.0.1]:1/sctp").unwrap(), "10.0.0.1:1/SCTP");
        for text in ["", "10.96.0.1", "web:80", "fd00::1:80", "10.96.0.1:80/icmp", "10.96.0.1:65536"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
