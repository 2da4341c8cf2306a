//! nftables' netlink messages, for one table. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::{collections::BTreeMap, io};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{
    rules::Chain,
    sets::{Element, Set},
};
use crate::{
    netlink::{self, Netlink, Raw, append_attribute, attribute, c_text},
    nfnetlink::{self, HEADER_LEN, nested, number, text},
};

/// A transaction must fit the socket's buffer.
const ELEMENTS_PER_TRANSACTION: usize = 1024;
/// An attribute's length has 16 bits.
const ELEMENTS_PER_MESSAGE: usize = 512;
const KEY: u16 = 1;
const DATA: u16 = 2;
const KEY_END: u16 = 10;

/// Changes to elements, which go to the kernel together: first the removals, then the additions.
#[derive(Default)]
pub struct Edits {
    by_set: BTreeMap<(bool, Set), Vec<Vec<u8>>>,
    count: usize,
}

impl Edits {
    pub fn add(&mut self, Element { set, key, data }: &Element) {
        self.push((true, *set), key, data);
    }

    pub fn remove(&mut self, Element { set, key, .. }: &Element) {
        self.push((false, *set), key, &[]);
    }

    fn push(&mut self, list: (bool, Set), key: &[u8], data: &[u8]) {
        let (first, last) = key.split_at(if list.1.is_ranged() { key.len() / 2 } else { key.len() });
        let parts = [(KEY, first), (KEY_END, last), (DATA, data)].into_iter().filter(|(_, bytes)| !bytes.is_empty());
        // In one buffer, since a start encodes several for each Service.
        let mut element = Vec::with_capacity(32 + key.len() + data.len());
        append_attribute(&mut element, 1 | NLA_F_NESTED, |out| {
            for (kind, bytes) in parts {
                append_attribute(out, kind | NLA_F_NESTED, |out| append_attribute(out, 1, |out| out.extend(bytes)));
            }
        });
        self.by_set.entry(list).or_default().push(element);
        self.count += 1;
    }
}

/// Closing its socket would wait for the kernel to free what was removed, so it is kept.
pub struct Connection {
    netlink: Netlink,
    pub table: String,
}

impl Connection {
    pub fn open(table: String) -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open(NETLINK_NETFILTER)?, table })
    }

    pub fn port_id(&self) -> io::Result<u32> {
        self.netlink.port_id()
    }

    /// Every message has its table's name as attribute 1.
    fn message(&self, kind: i32, attributes: &[Vec<u8>]) -> Raw {
        nfnetlink::message(kind, libc::NFPROTO_INET, &[text(1, &self.table), attributes.concat()])
    }

    fn commit(&self, requests: Vec<(Raw, u16)>) -> io::Result<()> {
        self.netlink.transact([nfnetlink::begin(None)].into_iter().chain(requests).chain([nfnetlink::end()]))
    }

    /// Makes the table and its sets if they are missing, and gives these chains exactly their rules, all at once.
    pub fn define(&self, chains: &[Chain]) -> io::Result<()> {
        self.define_sets(Set::all(), chains)
    }

    /// The same for a table with other sets.
    pub fn define_sets(&self, sets: impl IntoIterator<Item = Set>, chains: &[Chain]) -> io::Result<()> {
        self.commit(self.definition(0, sets.into_iter(), chains))
    }

    /// Makes a table that nobody else can change, and that goes when this connection does.
    pub fn define_own(&self, sets: impl Iterator<Item = Set>, chains: &[Chain]) -> io::Result<()> {
        const NFT_TABLE_F_OWNER: u32 = 2;
        self.commit(self.definition(NFT_TABLE_F_OWNER, sets, chains))
    }

    /// As [`Self::define`], but a transaction that has no end is checked and then undone.
    pub fn rehearse(&self, chains: &[Chain]) -> io::Result<()> {
        self.netlink.transact([nfnetlink::begin(None)].into_iter().chain(self.definition(0, Set::all(), chains)))
    }

    fn definition(&self, flags: u32, sets: impl Iterator<Item = Set>, chains: &[Chain]) -> Vec<(Raw, u16)> {
        let create = |kind, attributes: &[Vec<u8>]| (self.message(kind, attributes), NLM_F_CREATE);
        let mut requests = vec![create(libc::NFT_MSG_NEWTABLE, &[number(2, flags)])];
        requests.extend((1..).zip(sets).map(|(id, set)| create(libc::NFT_MSG_NEWSET, &set.definition(id))));
        for Chain { name, hook, .. } in chains {
            let hook = hook.iter().flat_map(|&(kind, hook, priority)| {
                [nested(4, &[number(1, hook as u32), number(2, priority.cast_unsigned())]), text(7, kind)]
            });
            requests.push(create(libc::NFT_MSG_NEWCHAIN, &[text(3, name), hook.flatten().collect()]));
        }
        requests.extend(chains.iter().flat_map(|chain| self.refill(chain)));
        requests
    }

    pub fn set_rules(&self, chain: &Chain) -> io::Result<()> {
        self.commit(self.refill(chain))
    }

    fn refill(&self, Chain { name, rules, .. }: &Chain) -> Vec<(Raw, u16)> {
        let append = |rule: &super::expression::Rule| {
            let attributes = [text(2, name), nested(4, std::slice::from_ref(&rule.0))];
            (self.message(libc::NFT_MSG_NEWRULE, &attributes), NLM_F_CREATE | NLM_F_APPEND)
        };
        [(self.message(libc::NFT_MSG_DELRULE, &[text(2, name)]), 0)]
            .into_iter()
            .chain(rules.iter().map(append))
            .collect()
    }

    pub fn remove_chains_but(&self, kept: &[Chain]) -> io::Result<()> {
        let all = self.netlink.list(self.message(libc::NFT_MSG_GETCHAIN, &[]))?;
        let ours = all.iter().filter(|chain| self.is_about_table(chain));
        let names = ours.filter_map(|chain| attribute(&chain.payload[HEADER_LEN..], 3)).map(c_text);
        let names: Vec<_> = names.filter(|name| kept.iter().all(|chain| chain.name != name)).collect();
        let flush = names.iter().map(|name| (self.message(libc::NFT_MSG_DELRULE, &[text(2, name)]), 0));
        let remove = names.iter().map(|name| (self.message(libc::NFT_MSG_DELCHAIN, &[text(3, name)]), 0));
        if names.is_empty() { Ok(()) } else { self.commit(flush.chain(remove).collect()) }
    }

    pub fn remove_table(&self) -> io::Result<()> {
        match self.commit(vec![(self.message(libc::NFT_MSG_DELTABLE, &[]), 0)]) {
            Err(error) if error.kind() == io::ErrorKind::NotFound || netlink::is_unsupported(&error) => Ok(()),
            result => result,
        }
    }

    /// It differs for each table that has had the name.
    pub fn table_handle(&self) -> Option<Vec<u8>> {
        let table = self.netlink.get(self.message(libc::NFT_MSG_GETTABLE, &[])).ok()??;
        attribute(table.payload.get(HEADER_LEN..)?, 4).map(Vec::from)
    }

    pub fn is_about_table(&self, Raw { kind, payload }: &Raw) -> bool {
        let name = payload.get(HEADER_LEN..).and_then(|attributes| attribute(attributes, 1));
        i32::from(kind & 0xff) != libc::NFT_MSG_NEWGEN && name.is_some_and(|name| c_text(name) == self.table)
    }

    /// Sends the edits if there are many. A reader sees all that were made between two calls, or none.
    pub fn send_if_full(&self, edits: &mut Edits) -> io::Result<()> {
        if edits.count < ELEMENTS_PER_TRANSACTION { Ok(()) } else { self.send(std::mem::take(edits)) }
    }

    pub fn add_all(&self, elements: impl Iterator<Item = Element>) -> io::Result<()> {
        let mut edits = Edits::default();
        for element in elements {
            edits.add(&element);
            self.send_if_full(&mut edits)?;
        }
        self.send(edits)
    }

    pub fn send(&self, edits: Edits) -> io::Result<()> {
        let mut requests = Vec::new();
        for ((is_added, set), elements) in &edits.by_set {
            let (kind, flags) =
                if *is_added { (libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE) } else { (libc::NFT_MSG_DELSETELEM, 0) };
            let message = |part| (self.message(kind, &[text(2, &set.name()), nested(3, part)]), flags);
            requests.extend(elements.chunks(ELEMENTS_PER_MESSAGE).map(message));
        }
        if requests.is_empty() { Ok(()) } else { self.commit(requests) }
    }

    /// Shows `visit` every element, perhaps more than once.
    pub fn scan(&self, visit: impl FnMut(Element)) -> io::Result<()> {
        self.scan_sets(Set::all(), visit)
    }

    pub fn scan_sets(&self, sets: impl IntoIterator<Item = Set>, mut visit: impl FnMut(Element)) -> io::Result<()> {
        for set in sets {
            let scanned =
                self.netlink.visit(self.message(libc::NFT_MSG_GETSETELEM, &[text(2, &set.name())]), |found: Raw| {
                    let list = found.payload.get(HEADER_LEN..).and_then(|attributes| attribute(attributes, 3));
                    for (_, element) in netlink::attributes(list.unwrap_or_default()) {
                        let part =
                            |kind| attribute(element, kind).and_then(|data| attribute(data, 1)).unwrap_or_default();
                        visit(Element { set, key: [part(KEY), part(KEY_END)].concat(), data: part(DATA).into() });
                    }
                });
            // A change to any table interrupts a dump. One to this table is followed by another scan.
            scanned.or_else(|error| if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }
}
