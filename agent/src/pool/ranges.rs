//! The addresses that `--load-balancer-pool` names.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use shunt_services::{Family, parse_cidr, parse_ip};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pool {
    Ranges(Ranges),
    /// The nodes' own addresses.
    Nodes,
}

/// In the order given, which is the order in which they are used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranges(Vec<Range>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Range {
    text: String,
    first: IpAddr,
    last: IpAddr,
    /// Written as a CIDR, so it may hold addresses that a subnet keeps for itself.
    is_prefix: bool,
}

impl Pool {
    /// `None` if there are no items.
    pub fn parse<'a>(items: impl Iterator<Item = &'a str>) -> Result<Option<Self>> {
        let items: Vec<_> = items.collect();
        match items[..] {
            [] | ["none"] => return Ok(None),
            ["nodes"] => return Ok(Some(Self::Nodes)),
            _ => ensure!(!items.contains(&"nodes"), "`nodes` cannot be combined with ranges"),
        }
        let mut ranges = Vec::<Range>::new();
        for item in items {
            let range = Range::parse(item)?;
            if let Some(other) = ranges.iter().find(|other| other.overlaps(range.first, range.last)) {
                bail!("{item} overlaps {}", other.text);
            }
            ranges.push(range);
        }
        Ok(Some(Self::Ranges(Ranges(ranges))))
    }

    /// Fails if the pool has an address in `net`, which `what` describes.
    pub fn keep_clear_of(&self, net: IpNet, what: &str) -> Result<()> {
        let Self::Ranges(Ranges(ranges)) = self else { return Ok(()) };
        match ranges.iter().find(|range| range.overlaps(net.network(), net.broadcast())) {
            Some(range) => bail!("invalid --load-balancer-pool: {} overlaps {what}", range.text),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes => f.write_str("nodes"),
            Self::Ranges(Ranges(ranges)) => {
                f.write_str(&Vec::from_iter(ranges.iter().map(|range| &*range.text)).join(","))
            }
        }
    }
}

impl Ranges {
    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|range| range.overlaps(ip, ip) && range.offers(ip))
    }

    pub fn overlaps(&self, net: IpNet) -> bool {
        self.0.iter().any(|range| range.overlaps(net.network(), net.broadcast()))
    }

    pub fn addresses(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        self.0.iter().filter(move |range| Family::of(range.first) == family).flat_map(move |range| {
            let address = move |number| match family {
                Family::V4 => Ipv4Addr::from_bits(number as u32).into(),
                Family::V6 => Ipv6Addr::from_bits(number).into(),
            };
            (number(range.first)..=number(range.last)).map(address).filter(|&ip| range.offers(ip))
        })
    }
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

impl Range {
    fn parse(text: &str) -> Result<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let net = parse_cidr(text).filter(|net| net.prefix_len() < net.max_prefix_len());
        let ends = parse_cidr(text).map(|net| (net.network(), net.broadcast()));
        let (first, last) = ends
            .or_else(|| parse_ip(first.trim()).zip(parse_ip(last.trim())))
            .with_context(|| format!("{text:?} is neither a CIDR nor a range such as 192.168.1.240-192.168.1.250"))?;
        ensure!(first.is_ipv4() == last.is_ipv4(), "{text} has ends of different families");
        ensure!(first <= last, "{text} is reversed: write {last}-{first}");
        let range = Self { text: text.into(), first, last, is_prefix: net.is_some() };
        let special = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", "::/64", "fe80::/10", "ff00::/8"];
        match special.into_iter().filter_map(parse_cidr).find(|net| range.overlaps(net.network(), net.broadcast())) {
            Some(net) => bail!("{text} overlaps {net}, whose addresses no Service can have"),
            None => Ok(range),
        }
    }

    /// Every IPv4 address sorts before every IPv6 one, so the families never overlap.
    fn overlaps(&self, first: IpAddr, last: IpAddr) -> bool {
        self.first <= last && first <= self.last
    }

    /// Leaves out a /24's network and broadcast addresses, and a /64's router anycast address.
    fn offers(&self, ip: IpAddr) -> bool {
        !self.is_prefix || if ip.is_ipv4() { !matches!(number(ip) as u8, 0 | 255) } else { number(ip) as u64 != 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Option<Pool>> {
        Pool::parse(text.split(','))
    }

    #[test]
    fn ranges_give_their_addresses_in_order() {
        let Ok(Some(Pool::Ranges(ranges))) = parse("10.0.1.252/30,fd00::/127,10.0.0.255-10.0.1.0,10.0.2.0/32") else {
            panic!()
        };
        let list = |family| Vec::from_iter(ranges.addresses(family).map(|ip| ip.to_string())).join(" ");
        assert_eq!(list(Family::V4), "10.0.1.252 10.0.1.253 10.0.1.254 10.0.0.255 10.0.1.0 10.0.2.0");
        assert_eq!(list(Family::V6), "fd00::1");
    }

    #[test]
    fn a_bad_pool_is_named() {
        for (text, complaint) in [
            ("10.0.0.9-10.0.0.1", "is reversed: write 10.0.0.1-10.0.0.9"),
            ("10.0.0.1-fd00::1", "different families"),
            ("10.0.0.1-9", "neither a CIDR nor a range"),
            ("10.0.0.0/24,10.0.0.7", "10.0.0.7 overlaps 10.0.0.0/24"),
            ("nodes,10.0.0.0/24", "cannot be combined"),
            ("0.0.0.0/0", "no Service can have"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(complaint), "{text}: {error}");
        }
    }
}
