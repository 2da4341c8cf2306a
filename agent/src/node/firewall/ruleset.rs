//! As much of netfilter's rules as shunt needs, in one form for nftables and iptables.

use std::fmt;

/// Every chain but shunt's own.
pub struct Ruleset {
    pub chains: Vec<Chain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Which iptables-nft writes to as well.
    Nftables,
    Legacy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub backend: Backend,
    /// `ip`, `ip6` or `inet`.
    pub family: &'static str,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub table: Table,
    pub name: String,
    pub drops_by_default: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// In iptables-legacy, the entry's offset in its table.
    pub handle: u64,
    /// From iptables' `comment` match.
    pub comment: String,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Jump(String),
    #[default]
    Other,
}

impl Chain {
    /// kube-proxy's or kubelet's.
    pub fn is_kubernetes(&self) -> bool {
        self.table.name == "kube-proxy" || self.name.starts_with("KUBE-")
    }

    pub fn is_iptables_forward(&self) -> bool {
        self.name == "FORWARD" && self.table.name == "filter" && self.table.family != "inet"
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let legacy = if self.table.backend == Backend::Legacy { " (iptables-legacy)" } else { "" };
        write!(f, "chain {} of table {} {}{legacy}", self.name, self.table.family, self.table.name)
    }
}
