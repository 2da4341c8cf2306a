//! shunt's nftables table, which only nodes with IPsec or with a firewall such as firewalld get. Its rules never change.
//!
//! ```text
//! chain dnat   { nat prerouting;     meta priority 5348:10 dnat to ip daddr : th dport ^ 0x8000 }    and for IPv6
//! chain snat   { nat postrouting;    meta mark & 0x4000 != 0 masquerade }
//! chain unmark { filter postrouting; meta mark & 0x4000 != 0 meta mark set meta mark ^ 0x4000 }
//! ```

use std::io;

use netlink_packet_core::{DefaultNla, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily as Family,
    nftables::{
        Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, Expressions, Hook, HookNumber, InetHookNumber, Meta,
        MetaKey, NfTablesMessage, Operator, Payload, Register, RuleAttribute, RuleMessage, TableAttribute,
        TableMessage,
    },
    none::ControlMessage,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use shunt_common::{
    flow::FLIPPED_PORT_BIT,
    routing::{DNAT_PRIORITY, MASQUERADE_MARK},
};

use crate::{
    netlink::{self, Netlink},
    node::firewall::OWN_TABLE_PREFIX,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// Gives translated flows `ct status dnat`.
    Dnat,
    /// Masquerades where IPsec can still see the result.
    Snat,
}

pub struct Table {
    pub name: String,
}

struct Chain {
    name: &'static str,
    kind: &'static str,
    hook: InetHookNumber,
    priority: i32,
    rules: Vec<Vec<Expressions>>,
}

impl Part {
    pub fn chain_names(self) -> impl Iterator<Item = &'static str> {
        self.chains().into_iter().map(|chain| chain.name)
    }

    /// The NAT chains come before others', which must not take these packets.
    fn chains(self) -> Vec<Chain> {
        use InetHookNumber::{PostRouting, PreRouting};
        let (early_dnat, snat) = (libc::NF_IP_PRI_NAT_DST - 10, libc::NF_IP_PRI_NAT_SRC);
        let chain = |name, kind, hook, priority, rules| Chain { name, kind, hook, priority, rules };
        let when_marked = |then: Vec<Expressions>| vec![is_marked().into_iter().chain(then).collect()];
        match self {
            Self::Dnat => {
                let rules = vec![flip_port(libc::NFPROTO_IPV4, 16, 4), flip_port(libc::NFPROTO_IPV6, 24, 16)];
                vec![chain("dnat", "nat", PreRouting, early_dnat, rules)]
            }
            Self::Snat => vec![
                chain("snat", "nat", PostRouting, snat - 10, when_marked(vec![other("masq", &[])])),
                // A tunnel's outer packet inherits the mark, and must not be masqueraded too.
                chain("unmark", "filter", PostRouting, snat + 1, when_marked(clear_mark())),
            ],
        }
    }
}

impl Table {
    pub fn new(scope: &str) -> Self {
        Self { name: format!("{OWN_TABLE_PREFIX}{scope}") }
    }

    pub fn install(&self, part: Part) -> io::Result<()> {
        let mut requests = vec![(NfTablesMessage::NewTable(self.message()), NLM_F_CREATE)];
        for Chain { name, kind, hook, priority, rules } in part.chains() {
            let hook = vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(priority.cast_unsigned())];
            let attributes = vec![
                ChainAttribute::Table(self.name.clone()),
                ChainAttribute::Name(name.into()),
                ChainAttribute::Hook(hook),
                ChainAttribute::Type(kind.into()),
            ];
            requests.push((NfTablesMessage::NewChain(ChainMessage { attributes }), NLM_F_CREATE));
            let place = vec![RuleAttribute::Table(self.name.clone()), RuleAttribute::Chain(name.into())];
            requests.push((NfTablesMessage::DeleteRule(RuleMessage { attributes: place.clone() }), 0));
            for rule in rules {
                let mut attributes = place.clone();
                attributes.push(RuleAttribute::Expressions(rule.into_iter().map(Into::into).collect()));
                requests.push((NfTablesMessage::NewRule(RuleMessage { attributes }), NLM_F_CREATE | NLM_F_APPEND));
            }
        }
        commit(requests)
    }

    pub fn remove(&self) -> io::Result<()> {
        match commit(vec![(NfTablesMessage::DeleteTable(self.message()), 0)]) {
            Err(error) if error.kind() == io::ErrorKind::NotFound || netlink::is_unsupported(&error) => Ok(()),
            result => result,
        }
    }

    fn message(&self) -> TableMessage {
        TableMessage { attributes: vec![TableAttribute::Name(self.name.clone())] }
    }
}

fn commit(mut requests: Vec<(NfTablesMessage, u16)>) -> io::Result<()> {
    // Any error is reported before the last request's verdict.
    requests.last_mut().into_iter().for_each(|(_, flags)| *flags |= NLM_F_ACK);
    let subsystem = NetfilterHeader::new(Family::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
    let bracket = |message| [(NetfilterMessage::new(subsystem.clone(), message), 0)].into_iter();
    let inet = |(message, flags)| (NetfilterMessage::new(NetfilterHeader::new(Family::Inet, 0, 0), message), flags);
    let batch = bracket(ControlMessage::BatchBegin).chain(requests.into_iter().map(inet));
    Netlink::open(NETLINK_NETFILTER)?.transact(batch.chain(bracket(ControlMessage::BatchEnd)))
}

fn flip_port(family: i32, address_at: u32, address_len: u32) -> Vec<Expressions> {
    // NFTA_NAT_TYPE, NFTA_NAT_FAMILY, NFTA_NAT_REG_ADDR_MIN and NFTA_NAT_REG_PROTO_MIN.
    let dnat = [(1, libc::NFT_NAT_DNAT), (2, family), (3, libc::NFT_REG_2), (5, libc::NFT_REG_1)];
    vec![
        load_meta(MetaKey::Priority),
        compare(Operator::Equal, &DNAT_PRIORITY.to_ne_bytes()),
        load_meta(MetaKey::Nfproto),
        compare(Operator::Equal, &[family as u8]),
        load_payload(Register::Reg2, libc::NFT_PAYLOAD_NETWORK_HEADER, address_at, address_len),
        load_payload(Register::Reg1, libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
        mask_and_xor(&[0xff; 2], &FLIPPED_PORT_BIT.0.to_ne_bytes()),
        other("nat", &dnat),
    ]
}

fn is_marked() -> [Expressions; 3] {
    let masked = mask_and_xor(&MASQUERADE_MARK.to_ne_bytes(), &[0; 4]);
    [load_meta(MetaKey::Mark), masked, compare(Operator::NotEqual, &[0; 4])]
}

fn clear_mark() -> Vec<Expressions> {
    let store = Expressions::Meta(vec![Meta::Key(MetaKey::Mark), Meta::SourceRegister(Register::Reg1)]);
    vec![load_meta(MetaKey::Mark), mask_and_xor(&[0xff; 4], &MASQUERADE_MARK.to_ne_bytes()), store]
}

fn load_meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

fn load_payload(register: Register, base: i32, offset: u32, len: u32) -> Expressions {
    let base = Payload::Base(base.cast_unsigned());
    Expressions::Payload(vec![Payload::DestinationRegister(register), base, Payload::Offset(offset), Payload::Len(len)])
}

fn compare(operator: Operator, value: &[u8]) -> Expressions {
    let value = Cmp::Data(DataAttribute::Value(value.into()));
    Expressions::Cmp(vec![Cmp::SourceRegister(Register::Reg1), Cmp::Op(operator), value])
}

fn mask_and_xor(mask: &[u8], xor: &[u8]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(mask.len() as u32),
        Bitwise::Mask(DataAttribute::Value(mask.into())),
        Bitwise::Xor(DataAttribute::Value(xor.into())),
    ])
}

fn other(name: &str, numbers: &[(u16, i32)]) -> Expressions {
    let attribute = |(kind, number): &(u16, i32)| DefaultNla::new(*kind, number.to_be_bytes().into());
    Expressions::Other { expression_type: name.into(), attributes: numbers.iter().map(attribute).collect() }
}
