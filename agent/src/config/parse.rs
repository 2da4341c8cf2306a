//! Values as Go programs spell them, for flags and for fields of the configuration file.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use shunt_services::ServiceName;

/// Keeps sums of times far from overflow.
const LONGEST: Duration = Duration::from_secs(i32::MAX as u64);

/// `500ms`, `30s`, `1h30m`, or a bare `0`.
pub fn duration(text: &str) -> Result<Duration> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let signed: jiff::SignedDuration = text.parse().ok().context("expected a duration such as 500ms, 30s or 1h30m")?;
    let duration = Duration::try_from(signed).ok().context("a duration cannot be negative")?;
    ensure!(duration <= LONGEST, "the duration is too long");
    Ok(duration)
}

pub fn period(text: &str) -> Result<Duration> {
    let period = duration(text)?;
    ensure!(!period.is_zero(), "the period must be longer than zero");
    Ok(period)
}

pub fn boolean(text: &str) -> Result<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => bail!("expected true or false"),
    }
}

pub fn count(text: &str) -> Result<u32> {
    text.parse().ok().context("expected a whole number, zero or more")
}

pub fn oom_score(text: &str) -> Result<i32> {
    text.parse().ok().filter(|score| (-1000..=1000).contains(score)).context("expected a number from -1000 to 1000")
}

pub fn string(text: &str) -> Result<String> {
    Ok(text.trim().to_owned())
}

/// Unlike clap's own parser this takes an empty path, which to kube-proxy means none.
pub fn path(text: &str) -> Result<PathBuf> {
    Ok(text.into())
}

pub fn ip(text: &str) -> Result<IpAddr> {
    shunt_services::parse_ip(text.trim()).context("expected an IP address")
}

pub fn cidr(text: &str) -> Result<IpNet> {
    let range =
        shunt_services::parse_cidr(text).with_context(|| format!("{text:?} is not a range such as 10.244.0.0/16"))?;
    Ok(range.trunc())
}

/// The items of comma-separated lists, without blanks.
pub fn items(lists: &[String]) -> impl Iterator<Item = &str> {
    lists.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// A label value, which is also safe as part of a file name.
pub fn proxy_name(text: &str) -> Result<String> {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    ensure!(
        text.len() <= 63
            && text.starts_with(alphanumeric)
            && text.ends_with(alphanumeric)
            && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c)),
        "expected a label value: up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
    );
    Ok(text.to_owned())
}

pub fn namespace(text: &str) -> Result<String> {
    let is_valid = text.len() <= 63 && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    ensure!(is_valid, "{text:?} is not the name of a namespace: up to 63 lower-case letters, digits and '-'");
    Ok(text.to_owned())
}

pub fn service_name(text: &str) -> Result<ServiceName> {
    match text.split('/').collect::<Vec<_>>()[..] {
        [namespace, name] if !namespace.is_empty() && !name.is_empty() => Ok(ServiceName::new(namespace, name)),
        _ => bail!("{text:?} is not NAMESPACE/NAME"),
    }
}

/// Where a port listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bind {
    Off,
    At(IpAddr, Option<u16>),
}

impl Bind {
    pub fn with_default_port(self, default: u16) -> Option<SocketAddr> {
        match self {
            Self::Off => None,
            Self::At(ip, port) => Some(SocketAddr::new(ip, port.unwrap_or(default))).filter(|at| at.port() != 0),
        }
    }
}

/// `IP:PORT`, a bare IP, `:PORT`, or nothing to turn the port off.
pub fn bind(text: &str) -> Result<Bind> {
    let text = text.trim();
    if text.is_empty() {
        Ok(Bind::Off)
    } else if let Ok(address) = text.parse::<SocketAddr>() {
        Ok(Bind::At(address.ip(), Some(address.port())))
    } else if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse() {
        Ok(Bind::At(ip, None))
    } else if let Some(Ok(port)) = text.strip_prefix(':').map(str::parse) {
        Ok(Bind::At(Ipv4Addr::UNSPECIFIED.into(), Some(port)))
    } else {
        bail!("expected an IP address and an optional port, such as 127.0.0.1:10249 or [::]:10256")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_go_style() {
        for (text, millis) in
            [("0", 0), ("0s", 0), ("500ms", 500), ("1m30s", 90_000), ("24h0m0s", 86_400_000), ("1.5s", 1500)]
        {
            assert_eq!(duration(text).unwrap(), Duration::from_millis(millis), "{text}");
        }
        for text in ["", "30", "-1s", "soon", "9999999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bind_address_may_lack_either_half() {
        let at = |text| bind(text).unwrap().with_default_port(7).map(|address| address.to_string());
        assert_eq!(at("127.0.0.1").unwrap(), "127.0.0.1:7");
        assert_eq!(at("::").unwrap(), "[::]:7");
        assert_eq!(at("[::1]:80").unwrap(), "[::1]:80");
        assert_eq!(at(":80").unwrap(), "0.0.0.0:80");
        assert_eq!(at(""), None);
        assert!(bind("127.0.0.1:99999").is_err());
    }

    #[test]
    fn ranges_may_be_sloppy() {
        assert_eq!(cidr("010.244.001.7/16").unwrap().to_string(), "10.244.0.0/16");
    }

    #[test]
    fn a_proxy_name_cannot_leave_its_folder() {
        assert!(proxy_name("shunt.dev_a-1").is_ok());
        for name in ["", "..", "a/b", "a+b", "-a"] {
            assert!(proxy_name(name).is_err(), "{name}");
        }
    }
}
