//! Reads nftables' chains and rules through netlink.

use std::io;

use netlink_packet_core::{DefaultNla, Nla, NlasIterator};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    nftables::{
        self as nft, Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, DevHookNumber, ExpressionAttribute,
        Expressions, HookNumber, Immediate, InetHookNumber, ListAttribute, Meta, MetaKey, NfTablesMessage, Operator,
        Payload, RuleAttribute, RuleMessage, VerdictAttribute,
    },
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::ruleset::{ANY_PORT, Backend, Chain, Hook, Rule, Table, Verdict};
use crate::netlink::{self, Netlink, c_text};

const DROP: u32 = libc::NF_DROP as u32;
const ACCEPT: u32 = libc::NF_ACCEPT as u32;
const IPS_DST_NAT: u32 = 1 << 5;
const NFT_OBJECT_CT_HELPER: i32 = 3;

pub fn chains() -> io::Result<Vec<Chain>> {
    let mut chains = Vec::new();
    for (family, message) in dump(Family::Unspec, NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() }))? {
        let NfTablesMessage::NewChain(message) = message else { continue };
        let Some(mut chain) = chain(family, message) else { continue };
        // Those can number a hundred thousand, and only their names matter.
        if !chain.is_kubernetes() {
            let attributes =
                vec![RuleAttribute::Table(chain.table.name.clone()), RuleAttribute::Chain(chain.name.clone())];
            for (_, message) in dump(family, NfTablesMessage::GetRule(RuleMessage { attributes }))? {
                if let NfTablesMessage::NewRule(message) = message {
                    chain.rules.push(rule(message));
                }
            }
        }
        chains.push(chain);
    }
    Ok(chains)
}

fn dump(family: Family, request: NfTablesMessage) -> io::Result<Vec<(Family, NfTablesMessage)>> {
    let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request);
    let answers = match Netlink::open(NETLINK_NETFILTER).and_then(|netlink| netlink.list(request)) {
        // The kernel has no nftables.
        Err(error) if netlink::is_unsupported(&error) => Vec::new(),
        answers => answers?,
    };
    let inner = |answer: NetfilterMessage| match answer.inner {
        NetfilterMessageInner::NfTables(message) => Some((answer.header.family, message)),
        _ => None,
    };
    Ok(answers.into_iter().filter_map(inner).collect())
}

fn chain(family: Family, message: ChainMessage) -> Option<Chain> {
    let family_name = match family {
        Family::IPv4 => "ip",
        Family::IPv6 => "ip6",
        Family::Inet => "inet",
        Family::NetDev => "netdev",
        _ => return None,
    };
    let table = Table { backend: Backend::Nftables, family: family_name, name: String::new() };
    let mut chain = Chain { table, name: String::new(), hook: None, drops_by_default: false, rules: Vec::new() };
    for attribute in message.attributes {
        match attribute {
            ChainAttribute::Table(name) => chain.table.name = name,
            ChainAttribute::Name(name) => chain.name = name,
            ChainAttribute::Policy(policy) => chain.drops_by_default = policy == DROP,
            ChainAttribute::Hook(parts) => chain.hook = chain.hook.or(hook(family, &parts)),
            ChainAttribute::Type(kind) if kind == "route" => chain.hook = Some(Hook::Reroute),
            _ => {}
        }
    }
    Some(chain)
}

fn hook(family: Family, parts: &[nft::Hook]) -> Option<Hook> {
    let is_early =
        parts.iter().any(|part| matches!(part, nft::Hook::Priority(at) if at.cast_signed() < libc::NF_IP_PRI_NAT_DST));
    parts.iter().find_map(|part| match part {
        // The crate reads a device's ingress hook as prerouting, which has the same number.
        nft::Hook::Number(HookNumber::Inet(InetHookNumber::PreRouting)) if is_early || family == Family::NetDev => {
            Some(Hook::BeforeDnat)
        }
        nft::Hook::Number(HookNumber::Inet(InetHookNumber::Ingress) | HookNumber::Dev(DevHookNumber::Ingress)) => {
            Some(Hook::BeforeDnat)
        }
        nft::Hook::Number(HookNumber::Inet(InetHookNumber::Forward)) => Some(Hook::Forward),
        _ => None,
    })
}

/// What a rule last loaded, and is about to compare.
#[derive(Clone, Copy, Default, PartialEq)]
enum Field {
    DestinationPort,
    Destination {
        is_v6: bool,
    },
    ConntrackStatus,
    #[default]
    Other,
}

#[derive(Default)]
struct Reader {
    rule: Rule,
    field: Field,
    mask: Option<Vec<u8>>,
}

fn rule(message: RuleMessage) -> Rule {
    let mut reader = Reader::default();
    for attribute in message.attributes {
        let RuleAttribute::Expressions(list) = attribute else { continue };
        for element in list {
            let ListAttribute::Element(parts) = element else { continue };
            for part in parts {
                if let ExpressionAttribute::Data(expression) = part {
                    reader.read(expression);
                }
            }
        }
    }
    reader.rule
}

/// The first of these attributes that has this pattern.
macro_rules! find {
    ($attributes:expr, $pattern:pat => $value:expr) => {
        $attributes.iter().find_map(|attribute| if let $pattern = attribute { Some($value) } else { None })
    };
}

impl Reader {
    fn read(&mut self, expression: Expressions) {
        match expression {
            Expressions::Payload(parts) => {
                let (base, offset) =
                    (find!(parts, Payload::Base(base) => *base), find!(parts, Payload::Offset(at) => *at));
                self.load(
                    base.unwrap_or(0),
                    offset.unwrap_or(0),
                    find!(parts, Payload::Len(bytes) => *bytes).unwrap_or(0),
                );
            }
            Expressions::Meta(parts) if parts.iter().any(|part| matches!(part, Meta::SourceRegister(_))) => {
                self.rule.sets_mark |= parts.contains(&Meta::Key(MetaKey::Mark));
            }
            Expressions::Meta(parts) => {
                let names_a_protocol =
                    |key| matches!(key, MetaKey::L4Proto | MetaKey::Nfproto | MetaKey::EtherTypeProtocol);
                self.rule.tests_more |= !find!(parts, Meta::Key(key) => *key).is_some_and(names_a_protocol);
                self.field = Field::Other;
            }
            Expressions::Bitwise(parts) => {
                self.mask = find!(parts, Bitwise::Mask(DataAttribute::Value(mask)) => mask.clone())
            }
            Expressions::Cmp(parts) => {
                let value = find!(parts, Cmp::Data(DataAttribute::Value(value)) => value);
                if let Some((operator, value)) = find!(parts, Cmp::Op(operator) => operator).zip(value) {
                    self.compare(operator, value);
                }
            }
            Expressions::Immediate(parts) => {
                let Some(verdict) = find!(parts, Immediate::Data(DataAttribute::Verdict(verdict)) => verdict) else {
                    return;
                };
                if let Some(chain) = find!(verdict, VerdictAttribute::Chain(chain) => chain) {
                    self.rule.verdict = Verdict::Jump(chain.clone());
                } else if verdict.contains(&VerdictAttribute::Code(DROP.into())) {
                    self.rule.verdict = Verdict::Drop;
                } else if verdict.contains(&VerdictAttribute::Code(ACCEPT.into())) {
                    self.rule.verdict = Verdict::Accept;
                }
            }
            Expressions::Other { expression_type, attributes } => self.read_other(&expression_type, &attributes),
            _ => {}
        }
    }

    /// Until a comparison narrows it, a loaded field matches anything.
    fn load(&mut self, base: u32, offset: u32, length: u32) {
        const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
        const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
        (self.field, self.mask) = (Field::Other, None);
        match (base, offset, length) {
            (TRANSPORT, 2, 2) => (self.field, self.rule.ports) = (Field::DestinationPort, Some(vec![ANY_PORT])),
            (TRANSPORT, 0, 4) => self.rule.ports = Some(vec![ANY_PORT]),
            (NETWORK, 16 | 24, _) => {
                (self.field, self.rule.destination) = (Field::Destination { is_v6: offset == 24 }, Some(Vec::new()));
            }
            (NETWORK, 12, _) | (NETWORK, 8, 2..) => self.rule.tests_source = true,
            _ => self.rule.tests_more = true,
        }
    }

    fn compare(&mut self, operator: &Operator, value: &[u8]) {
        match (self.field, self.rule.ports.as_deref_mut(), value) {
            (Field::Destination { is_v6 }, ..) if *operator == Operator::Equal => {
                self.rule.set_destination(is_v6, value, self.mask.as_deref());
            }
            (Field::ConntrackStatus, ..) => {
                let bits = |bytes: &[u8]| bytes.first_chunk().map_or(0, |word| u32::from_ne_bytes(*word));
                let wanted = if *operator == Operator::Equal { bits(value) } else { !bits(value) };
                self.rule.tests_dnat |= self.mask.as_deref().map_or(!0, bits) & wanted & IPS_DST_NAT != 0;
            }
            (Field::DestinationPort, Some([range]), &[high, low]) if self.mask.is_none() => {
                let port = u16::from_be_bytes([high, low]);
                *range = match operator {
                    Operator::Equal => port..=port,
                    Operator::GreaterThan | Operator::GreatherThanEqual => port..=*range.end(),
                    Operator::LessThan | Operator::LessThanEqual => *range.start()..=port,
                    _ => return,
                };
            }
            _ => {}
        }
    }

    /// The crate leaves these as numbered attributes; the numbers are those of `linux/netfilter/nf_tables.h`.
    fn read_other(&mut self, kind: &str, attributes: &[DefaultNla]) {
        let value = |number: u16| {
            let attribute = attributes.iter().find(|attribute| attribute.kind() & 0x3fff == number)?;
            let mut bytes = vec![0; attribute.value_len()];
            attribute.emit_value(&mut bytes);
            Some(bytes)
        };
        let name = || c_text(&value(1).unwrap_or_default());
        let is = |number, wanted: i32| value(number).is_some_and(|value| value == wanted.to_be_bytes());
        match kind {
            "reject" => self.rule.verdict = Verdict::Drop,
            "nat" | "masq" | "redir" => self.rule.verdict = Verdict::Nat,
            "target" => self.rule.add_target(&name(), &value(3).unwrap_or_default()),
            "objref" => self.rule.sets_helper |= is(1, NFT_OBJECT_CT_HELPER),
            "match" => self.rule.add_match(&name(), &value(3).unwrap_or_default()),
            "range" if value(2) == Some(vec![0; 4]) => {
                for (operator, number) in [(Operator::GreatherThanEqual, 3), (Operator::LessThanEqual, 4)] {
                    let nested = value(number).unwrap_or_default();
                    NlasIterator::new(&nested[..]).flatten().for_each(|end| self.compare(&operator, end.value()));
                }
            }
            "ct" => {
                // Only the keys for addresses and ports have a direction.
                let is_original = value(3).is_some_and(|direction| direction.iter().all(|byte| *byte == 0));
                self.rule.tests_original_destination |= is_original;
                self.field = if is(2, libc::NFT_CT_STATUS) { Field::ConntrackStatus } else { Field::Other };
                (self.mask, self.rule.tests_more) = (None, true);
            }
            "counter" | "log" | "range" => {}
            _ => (self.field, self.rule.tests_more) = (Field::Other, true),
        }
    }
}
