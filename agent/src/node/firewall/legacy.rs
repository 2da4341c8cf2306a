//! Reads iptables-legacy's tables, which have no netlink interface. The layouts are those of `linux/netfilter_ipv4/
//! ip_tables.h` and its IPv6 twin.

use std::{collections::HashMap, fs, io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use super::ruleset::{Backend, Chain, Hook, Rule, Table, Verdict};
use crate::netlink::c_text;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
const INFO_LEN: usize = 84;
const ENTRIES_AT: usize = 40;
/// A match or a target: its size, name and revision, then its data.
const EXTENSION_HEADER: usize = 32;
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

struct Layout {
    family: &'static str,
    /// Lists the tables in use. Asking for any other would load its module.
    names: &'static str,
    domain: Domain,
    level: i32,
    address_len: usize,
    inversions_at: usize,
    /// Followed by the offset of the next entry.
    target_offset_at: usize,
    matches_at: usize,
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        family: "ip",
        names: "/proc/net/ip_tables_names",
        domain: Domain::IPV4,
        level: libc::IPPROTO_IP,
        address_len: 4,
        inversions_at: 83,
        target_offset_at: 88,
        matches_at: 112,
    },
    Layout {
        family: "ip6",
        names: "/proc/net/ip6_tables_names",
        domain: Domain::IPV6,
        level: libc::IPPROTO_IPV6,
        address_len: 16,
        inversions_at: 132,
        target_offset_at: 140,
        matches_at: 168,
    },
];

pub fn chains() -> io::Result<Vec<Chain>> {
    let mut chains = Vec::new();
    for layout in &LAYOUTS {
        for name in fs::read_to_string(layout.names).unwrap_or_default().lines() {
            let (info, entries) = layout.fetch(name)?;
            let table = Table { backend: Backend::Legacy, family: layout.family, name: name.into() };
            let parsed = layout.parse(&table, &info, &entries);
            chains.extend(parsed.ok_or_else(|| io::Error::other(format!("table {name} has an unknown layout")))?);
        }
    }
    Ok(chains)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn short(bytes: &[u8], at: usize) -> Option<usize> {
    bytes.get(at..)?.first_chunk().map(|&pair| u16::from_ne_bytes(pair).into())
}

/// Its name and data, and what follows it.
fn extension(bytes: &[u8]) -> Option<(String, &[u8], &[u8])> {
    let (this, rest) = bytes.split_at_checked(short(bytes, 0)?)?;
    Some((c_text(this.get(2..EXTENSION_HEADER - 1)?), this.get(EXTENSION_HEADER..)?, rest))
}

impl Layout {
    fn fetch(&self, table: &str) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        let ask = |option, length: usize, size: &[u8]| {
            let mut buffer = vec![0_u8; length];
            buffer.iter_mut().zip(table.bytes().take(NAME_LEN - 1)).for_each(|(to, from)| *to = from);
            buffer[NAME_LEN..][..size.len()].copy_from_slice(size);
            let mut length = length as libc::socklen_t;
            // SAFETY: the kernel reads and writes at most `length` bytes, which is the buffer's size.
            let result = unsafe {
                libc::getsockopt(socket.as_raw_fd(), self.level, option, buffer.as_mut_ptr().cast(), &mut length)
            };
            if result == 0 { Ok(buffer) } else { Err(io::Error::last_os_error()) }
        };
        let mut attempts = 0;
        loop {
            let info = ask(GET_INFO, INFO_LEN, &[])?;
            let size = word(&info, INFO_LEN - 4).unwrap_or(0);
            match ask(GET_ENTRIES, ENTRIES_AT + size as usize, &size.to_ne_bytes()) {
                // The table was replaced in between.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && attempts < 10 => attempts += 1,
                entries => return Ok((info, entries?.split_off(ENTRIES_AT))),
            }
        }
    }

    fn parse(&self, table: &Table, info: &[u8], entries: &[u8]) -> Option<Vec<Chain>> {
        let valid_hooks = word(info, NAME_LEN)?;
        let hook_at = |list: usize, at: usize| {
            (0..HOOKS.len()).find(|hook| valid_hooks >> hook & 1 == 1 && word(info, list + 4 * hook) == Some(at as u32))
        };
        let (mut chains, mut starts, mut at) = (Vec::<Chain>::new(), HashMap::new(), 0);
        let chain = |name, hook| Chain { table: table.clone(), name, hook, drops_by_default: false, rules: Vec::new() };
        while at < entries.len() {
            let entry = entries.get(at..)?;
            let entry = entry.get(..short(entry, self.target_offset_at + 2)?)?;
            let (head, target) = entry.split_at_checked(short(entry, self.target_offset_at)?)?;
            let (target, data, _) = extension(target)?;
            if let Some(hook) = hook_at(NAME_LEN + 4, at) {
                let kind = match (HOOKS[hook], table.name.as_str()) {
                    ("PREROUTING", "raw" | "mangle") => Some(Hook::BeforeDnat),
                    ("OUTPUT", "mangle") => Some(Hook::Reroute),
                    ("FORWARD", _) => Some(Hook::Forward),
                    _ => None,
                };
                chains.push(chain(HOOKS[hook].into(), kind));
            }
            let verdict = word(data, 0).filter(|_| target.is_empty()).map(u32::cast_signed);
            if target == "ERROR" {
                // This is how a user's chain begins; a jump names the entry after it.
                starts.insert((at + entry.len()).to_string(), c_text(data));
                chains.push(chain(c_text(data), None));
            } else if hook_at(NAME_LEN + 24, at).is_some() {
                chains.last_mut()?.drops_by_default = verdict == Some(DROP);
            } else {
                let verdict = match verdict {
                    Some(DROP) => Verdict::Drop,
                    Some(offset @ 0..) => Verdict::Jump(offset.to_string()),
                    Some(ACCEPT) => Verdict::Accept,
                    _ => Verdict::Other,
                };
                let mut rule = Rule { verdict, ..self.tests(head)? };
                rule.add_target(&target, data);
                chains.last_mut()?.rules.push(rule);
            }
            at += entry.len();
        }
        for rule in chains.iter_mut().flat_map(|chain| &mut chain.rules) {
            if let Verdict::Jump(offset) = &rule.verdict {
                rule.verdict = starts.get(offset).cloned().map_or(Verdict::Other, Verdict::Jump);
            }
        }
        Some(chains)
    }

    /// An entry begins with a source and a destination, their masks, and the names of two devices.
    fn tests(&self, head: &[u8]) -> Option<Rule> {
        const INVERTS_DESTINATION: u8 = 0x10;
        let field = |index: usize| head.get(index * self.address_len..)?.get(..self.address_len);
        let is_set = |bytes: &[u8]| bytes.iter().any(|byte| *byte != 0);
        let devices = head.get(4 * self.address_len..)?.get(..2 * libc::IFNAMSIZ)?;
        let mut rule = Rule { tests_source: is_set(field(2)?), tests_more: is_set(devices), ..Rule::default() };
        if head.get(self.inversions_at)? & INVERTS_DESTINATION != 0 {
            rule.destination = Some(Vec::new());
        } else if is_set(field(3)?) {
            rule.set_destination(self.address_len == 16, field(1)?, field(3));
        }
        let mut matches = head.get(self.matches_at..)?;
        while !matches.is_empty() {
            let (name, data, rest) = extension(matches)?;
            rule.add_match(&name, data);
            matches = rest;
        }
        Some(rule)
    }
}
