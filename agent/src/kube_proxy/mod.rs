//! What shunt can learn about the kube-proxy on its node.

pub mod connections;
pub mod ports;
mod probe;
pub mod rules;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

pub use probe::{Answer, health, metrics, probe, usual_metrics_address};

const HEALTH_PORT: u16 = 10256;
/// kube-proxy retries a taken port every five seconds, so it has a free one after this long.
pub const BIND_TIME: Duration = Duration::from_secs(6);

/// Whether kube-proxy has rules on this node, or answers on its usual ports.
///
/// A "no" takes [`BIND_TIME`], because an agent that has just stopped may have kept kube-proxy from its ports.
pub fn is_present() -> bool {
    if rules::read().is_ok_and(|rules| !rules.is_empty()) {
        return true;
    }
    let answers = |ip: IpAddr| {
        let address = SocketAddr::new(ip, HEALTH_PORT);
        health(address).is_kube_proxy() || metrics(usual_metrics_address(address)).is_kube_proxy()
    };
    let began = Instant::now();
    while began.elapsed() < BIND_TIME {
        if answers(Ipv4Addr::LOCALHOST.into()) || answers(Ipv6Addr::LOCALHOST.into()) {
            return true;
        }
        thread::sleep(Duration::from_millis(250));
    }
    false
}
