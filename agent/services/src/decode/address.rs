//! Addresses as Kubernetes reads them: padded with spaces, with leading zeros that are decimal, or v4-mapped.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// Reads an address as Kubernetes does: leading zeros are decimal, and a v4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    parse_as_written(text).map(|ip| ip.to_canonical())
}

/// Reads a range in the same way as [`parse_ip`]. Host bits are cleared.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    let (written, length) = (parse_as_written(address)?, decimal(length)?);
    let net = match written.to_canonical() {
        mapped if mapped != written && length >= 96 => IpNet::new(mapped, length - 96),
        _ => IpNet::new(written, length),
    };
    Some(net.ok()?.trunc())
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    if let Ok(ip) = text.parse() {
        return Some(ip);
    }
    match text.rsplit_once(':') {
        None => padded_v4(text).map(IpAddr::V4),
        Some((head, tail)) => format!("{head}:{}", padded_v4(tail)?).parse::<Ipv6Addr>().ok().map(IpAddr::V6),
    }
}

fn padded_v4(text: &str) -> Option<Ipv4Addr> {
    let octets: Vec<u8> = text.split('.').map(decimal).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

fn decimal(text: &str) -> Option<u8> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses() {
        for (text, expected) in [
            ("10.0.0.1", Some("10.0.0.1")),
            (" 010.000.008.009 ", Some("10.0.8.9")),
            ("::ffff:10.0.0.01", Some("10.0.0.1")),
            ("FD00:0000::0001", Some("fd00::1")),
            ("10.0.0.256", None),
            ("10.0.0", None),
            ("10.0.0.+1", None),
            ("fe80::1%eth0", None),
            ("", None),
        ] {
            assert_eq!(parse_ip(text).map(|ip| ip.to_string()).as_deref(), expected, "{text:?}");
        }
    }

    #[test]
    fn ranges() {
        for (text, expected) in [
            (" 010.1.2.3/08 ", Some("10.0.0.0/8")),
            ("::ffff:10.1.0.0/112", Some("10.1.0.0/16")),
            ("fd00::1/64", Some("fd00::/64")),
            ("10.0.0.0/33", None),
            ("10.0.0.0", None),
        ] {
            assert_eq!(parse_cidr(text).map(|net| net.to_string()).as_deref(), expected, "{text:?}");
        }
    }
}
