//! The proxies that are compared.

use shunt_lab::ProxySpec;

use crate::options::Contender;

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shunt => "shunt",
            Self::Direct => "shunt direct",
            Self::Nftables => "kube-proxy nftables",
            Self::Iptables => "kube-proxy iptables",
        }
    }

    pub fn is_shunt(self) -> bool {
        matches!(self, Self::Shunt | Self::Direct)
    }

    pub fn spec(self) -> ProxySpec {
        match self {
            Self::Shunt => ProxySpec::shunt(),
            Self::Direct => ProxySpec::shunt().flags("--routing direct"),
            Self::Nftables => ProxySpec::kube_proxy("nftables"),
            Self::Iptables => ProxySpec::kube_proxy("iptables"),
        }
    }
}
