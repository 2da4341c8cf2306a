//! As much of netfilter's rules as shunt needs, in one form for nftables and iptables.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::IpAddr,
    ops::RangeInclusive,
};

use ipnet::IpNet;
use shunt_common::node::PortRange;

/// Where clients send to. An unspecified address stands for any of its family.
pub type Target = (IpAddr, PortRange);

pub struct Ruleset {
    pub chains: Vec<Chain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    /// Which iptables-nft writes to as well.
    Nftables,
    Legacy,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    pub backend: Backend,
    pub family: &'static str,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    BeforeDnat,
    Forward,
    /// The output hook of a chain whose marks route a packet anew.
    Reroute,
}

#[derive(Debug)]
pub struct Chain {
    pub table: Table,
    pub name: String,
    /// `None` for other hooks too.
    pub hook: Option<Hook>,
    pub drops_by_default: bool,
    pub rules: Vec<Rule>,
}

/// Where a test cannot be read, as with a set or a negation, the rule is taken to match.
#[derive(Debug, Default)]
pub struct Rule {
    pub ports: Option<Vec<RangeInclusive<u16>>>,
    /// Empty if it cannot be read.
    pub destination: Option<Vec<IpNet>>,
    pub tests_source: bool,
    pub tests_original_destination: bool,
    /// A state, a mark, a device or the like.
    pub tests_more: bool,
    /// It matches the flows that netfilter's own DNAT has translated.
    pub tests_dnat: bool,
    pub sets_mark: bool,
    pub sets_helper: bool,
    pub verdict: Verdict,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    /// Or reject.
    Drop,
    Jump(String),
    /// SNAT, DNAT, masquerade or redirect.
    Nat,
    #[default]
    Other,
}

pub const ANY_PORT: RangeInclusive<u16> = 0..=u16::MAX;

impl Ruleset {
    /// These chains, and those that they jump to, but for Kubernetes' own.
    pub fn reachable<'a>(&'a self, first: impl IntoIterator<Item = &'a Chain>) -> Vec<&'a Chain> {
        let by_name: HashMap<_, _> = self.chains.iter().map(|chain| ((&chain.table, &chain.name), chain)).collect();
        let (mut waiting, mut seen, mut found) = (Vec::from_iter(first), HashSet::new(), Vec::new());
        while let Some(chain) = waiting.pop() {
            if !chain.is_kubernetes() && seen.insert((&chain.table, &chain.name)) {
                waiting.extend(chain.jumps().filter_map(|name| by_name.get(&(&chain.table, name))));
                found.push(chain);
            }
        }
        found
    }
}

impl Chain {
    pub fn jumps(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().filter_map(|rule| if let Verdict::Jump(name) = &rule.verdict { Some(name) } else { None })
    }

    /// kube-proxy's or kubelet's.
    pub fn is_kubernetes(&self) -> bool {
        self.table.name == "kube-proxy" || self.name.starts_with("KUBE-")
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let legacy = if self.table.backend == Backend::Legacy { " (iptables-legacy)" } else { "" };
        write!(f, "chain {} of table {} {}{legacy}", self.name, self.table.family, self.table.name)
    }
}

impl Rule {
    pub fn may_match(&self, (ip, ports): &Target) -> bool {
        let overlaps = |range: &RangeInclusive<u16>| *range.start() <= ports.last && ports.first <= *range.end();
        let covers = |range: &IpNet| range.contains(ip) || ip.is_unspecified() && !range.addr().is_loopback();
        self.ports.as_ref().is_none_or(|ranges| ranges.iter().any(overlaps))
            && self.destination.as_ref().is_none_or(|ranges| ranges.is_empty() || ranges.iter().any(covers))
    }

    /// It tests nothing but, perhaps, the destination address.
    pub fn tests_only_destination(&self) -> bool {
        self.ports.is_none() && !(self.tests_source || self.tests_original_destination || self.tests_more)
    }

    /// Takes in one of iptables' targets, other than a verdict or a jump.
    pub fn add_target(&mut self, name: &str, data: &[u8]) {
        const CT_HELPER_AT: usize = 12;
        match name {
            "REJECT" => self.verdict = Verdict::Drop,
            "SNAT" | "DNAT" | "MASQUERADE" | "REDIRECT" => self.verdict = Verdict::Nat,
            "MARK" | "CONNMARK" => self.sets_mark = true,
            "CT" => self.sets_helper = data.get(CT_HELPER_AT).is_some_and(|first| *first != 0),
            _ => {}
        }
    }

    /// `address` may be cut short, where a prefix ends on a whole byte.
    pub fn set_destination(&mut self, is_v6: bool, address: &[u8], mask: Option<&[u8]>) {
        let mut bytes = [0; 16];
        bytes.iter_mut().zip(address).for_each(|(to, from)| *to = *from);
        let [a, b, c, d, ..] = bytes;
        let length = mask.map_or(8 * address.len(), |mask| mask.iter().map(|byte| byte.count_ones() as usize).sum());
        let ip = if is_v6 { IpAddr::from(bytes) } else { [a, b, c, d].into() };
        self.destination = Some(IpNet::new(ip, length as u8).into_iter().collect());
    }

    /// Takes in one of iptables' match extensions, whose data is the same in both backends.
    pub fn add_match(&mut self, name: &str, data: &[u8]) {
        const INVERTS_DESTINATION_PORT: u8 = 2;
        const MULTIPORT_SOURCE: u8 = 0;
        const CONNTRACK_FLAGS_AT: usize = 146;
        const TESTS_STATE: u16 = 1;
        const STATE_DNAT: u16 = 1 << 7;
        const ORIGINAL_ADDRESS_OR_PORT: u16 = 1 << 3 | 1 << 9;

        let byte = |at: usize| data.get(at).copied().unwrap_or(0);
        let short = |at: usize| u16::from_ne_bytes([byte(at), byte(at + 1)]);
        match name {
            "tcp" | "udp" => {
                let is_inverted = byte(if name == "tcp" { 11 } else { 8 }) & INVERTS_DESTINATION_PORT != 0;
                let ports = short(4)..=short(6);
                self.tests_more |= ports == ANY_PORT;
                self.ports = (ports != ANY_PORT).then(|| vec![if is_inverted { ANY_PORT } else { ports }]);
            }
            "multiport" if byte(0) != MULTIPORT_SOURCE => {
                let (port, starts_range) = (|index: usize| short(2 + 2 * index), |index: usize| byte(32 + index) != 0);
                let range = |index| port(index)..=port(index + usize::from(starts_range(index)));
                self.ports =
                    Some(if byte(47) != 0 { vec![ANY_PORT] } else { (0..byte(1).into()).map(range).collect() });
            }
            "conntrack" if short(CONNTRACK_FLAGS_AT) & ORIGINAL_ADDRESS_OR_PORT != 0 => {
                self.tests_original_destination = true
            }
            "conntrack" => {
                let [tests, inversions, states] = [0, 2, 4].map(|after| short(CONNTRACK_FLAGS_AT + after));
                self.tests_dnat |= tests & !inversions & TESTS_STATE != 0 && states & STATE_DNAT != 0;
                self.tests_more = true;
            }
            "set" | "iprange" => self.tests_source = true,
            "comment" => {}
            _ => self.tests_more = true,
        }
    }
}
