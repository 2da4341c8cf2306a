//! Where the health and metrics ports listen.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use clap::Args;

use super::{
    file::File,
    parse::{self, Bind},
    switch::GoSwitch,
};
use crate::health::Ports;

const STATUS_PORT: u16 = 10266;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Ports (an empty address turns one off)")]
pub struct PortArgs {
    /// Where to serve shunt's own /healthz, /livez and /metrics, in both modes
    #[arg(long, value_name = "IP:PORT", value_parser = parse::bind, default_value = "127.0.0.1:10266")]
    status_bind_address: Bind,
    /// Where to serve kube-proxy's health checks, in replace mode [default: 0.0.0.0:10256]
    #[arg(long, value_name = "IP:PORT", value_parser = parse::bind)]
    healthz_bind_address: Option<Bind>,
    /// Where to serve kube-proxy's metrics, in replace mode [default: 127.0.0.1:10249]
    #[arg(long, value_name = "IP:PORT", value_parser = parse::bind)]
    metrics_bind_address: Option<Bind>,
    /// Exit if one of kube-proxy's two ports is taken at start, rather than wait for it
    #[arg(long, go_switch())]
    bind_address_hard_fail: Option<bool>,
    #[arg(long, hide = true, default_value_t = 10256)]
    healthz_port: u16,
    #[arg(long, hide = true, default_value_t = 10249)]
    metrics_port: u16,
}

impl PortArgs {
    pub(super) fn fill_from(&mut self, file: &mut File) -> Result<()> {
        file.fill(&mut self.healthz_bind_address, "healthzBindAddress", parse::bind)?;
        file.fill(&mut self.metrics_bind_address, "metricsBindAddress", parse::bind)?;
        file.fill(&mut self.bind_address_hard_fail, "bindAddressHardFail", parse::boolean)
    }

    /// The default addresses are in the family of `bind_address`.
    pub(super) fn resolve(&self, bind_address: Option<IpAddr>) -> Ports {
        let (any, loopback) = match bind_address {
            Some(IpAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
            _ => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
        };
        Ports {
            status: self.status_bind_address.with_default_port(STATUS_PORT),
            healthz: self.healthz_bind_address.unwrap_or(Bind::At(any, None)).with_default_port(self.healthz_port),
            metrics: self.metrics_bind_address.unwrap_or(Bind::At(loopback, None)).with_default_port(self.metrics_port),
            hard_fail: self.bind_address_hard_fail.unwrap_or(false),
        }
    }
}
