//! The proxies that are compared.

use shunt_lab::ProxySpec;

use crate::options::Contender;

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shunt => "shunt",
            Self::Nftables => "kube-proxy nftables",
            Self::Iptables => "kube-proxy iptables",
        }
    }

    pub fn spec(self) -> ProxySpec {
        match self {
            Self::Shunt => ProxySpec::shunt(),
            Self::Nftables => ProxySpec::kube_proxy("nftables"),
            Self::Iptables => ProxySpec::kube_proxy("iptables"),
        }
    }
}
