//! Edits iptables-legacy's FORWARD chain. The kernel takes only whole tables, in which a jump is an offset, so this
//! copies the table with its offsets corrected, and then gives each rule its counters back.

use std::{collections::HashMap, fs::File, io, os::fd::AsRawFd, thread, time::Duration};

use bytemuck::{bytes_of, cast_slice};

use super::{Edit, Match};
use crate::node::firewall::{
    Chain, TableName,
    legacy::{ACCEPT, Blob, EXTENSION_HEADER, IPV4, IPV6, Layout},
};

const LOCK: &str = "/run/xtables.lock";
const REPLACE: i32 = 64;
const ADD_COUNTERS: i32 = 65;
const FORWARD: usize = libc::NF_INET_FORWARD as usize;

pub fn apply(table: &TableName, plan: &impl Fn(&Chain) -> Option<Edit>) -> io::Result<()> {
    let _lock = lock().map_err(|error| io::Error::new(error.kind(), format!("cannot lock {LOCK}: {error}")))?;
    let blob = Blob::fetch(if table.family == IPV4.family { &IPV4 } else { &IPV6 }, &table.name)?;
    let edit = blob.chains()?.iter().find(|chain| chain.is_iptables_forward()).and_then(plan);
    edit.map_or(Ok(()), |edit| replace(&blob, &edit))
}

/// Waits for five seconds, as kube-proxy does.
fn lock() -> io::Result<File> {
    let file = File::open(LOCK).or_else(|_| File::create(LOCK))?;
    for _ in 0..100 {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        thread::sleep(Duration::from_millis(50));
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn replace(blob: &Blob, edit: &Edit) -> io::Result<()> {
    let info = blob.info;
    let mut bytes = Vec::new();
    // For each new entry, the index of the old one.
    let mut origins = Vec::new();
    // Whatever led to a deleted rule leads to the next, and whatever led to the end leads to the appended rules.
    let (mut moved, mut jumps, mut policy) = (HashMap::new(), Vec::new(), 0);
    for (index, entry) in blob.entries()?.iter().enumerate() {
        moved.insert(entry.offset, bytes.len() as u32);
        if u64::from(entry.offset) == edit.end.unwrap_or(info.policies[FORWARD].into()) {
            bytes.extend(edit.appended.iter().flat_map(|matches| accepting_entry(blob.layout, matches)));
            origins.extend(edit.appended.iter().map(|_| None));
        }
        if entry.offset == info.policies[FORWARD] {
            policy = bytes.len() as u32;
        }
        if !edit.stale.contains(&entry.offset.into()) {
            bytes.extend(entry.bytes);
            origins.push(Some(index));
            let destination = entry.code().and_then(|code| u32::try_from(code).ok());
            jumps.extend(destination.map(|to| (bytes.len() - entry.data.len(), to)));
        }
    }
    // The kernel ignores the offsets of hooks that the table lacks.
    let moved = |offset| moved.get(&offset).copied().unwrap_or(offset);
    for (at, to) in jumps {
        bytes[at..][..4].copy_from_slice(&moved(to).to_ne_bytes());
    }
    let mut policies = info.policies.map(moved);
    policies[FORWARD] = policy;

    // `struct ipt_replace`, then `struct xt_counters_info`.
    let count = origins.len() as u32;
    let mut counters = vec![[0_u64; 2]; info.entry_count as usize];
    let address = counters.as_mut_ptr().expose_provenance() as u64;
    let sizes = [info.valid_hooks, count, bytes.len() as u32];
    let words = [&sizes[..], &info.starts.map(moved), &policies, &[info.entry_count]].concat();
    // SAFETY: `address` has room for the `entry_count` counters that the request announces.
    unsafe { set(blob, REPLACE, &[&info.name, cast_slice(&words), bytes_of(&address), &bytes]) }?;
    let kept: Vec<_> = origins.iter().map(|origin| origin.map_or([0; 2], |index| counters[index])).collect();
    // SAFETY: this request holds no address.
    unsafe { set(blob, ADD_COUNTERS, &[&info.name, bytes_of(&[count, 0]), cast_slice(&kept)]) }
}

/// # Safety
/// The kernel must be free to write wherever the request tells it to.
unsafe fn set(blob: &Blob, option: i32, request: &[&[u8]]) -> io::Result<()> {
    let request = request.concat();
    let (socket, length) = (blob.socket.as_raw_fd(), request.len() as libc::socklen_t);
    // SAFETY: the kernel reads `length` bytes, which is the request's size. The caller vouches for what it writes.
    let result = unsafe { libc::setsockopt(socket, blob.layout.level, option, request.as_ptr().cast(), length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn accepting_entry(layout: &Layout, matches: &[Match]) -> Vec<u8> {
    let extension = |name: &str, revision: u8, data: &[u8]| {
        let mut bytes = [&((EXTENSION_HEADER + data.len()) as u16).to_ne_bytes(), name.as_bytes()].concat();
        bytes.resize(EXTENSION_HEADER - 1, 0);
        [&bytes[..], &[revision], data].concat()
    };
    let mut entry = vec![0; layout.matches_at];
    entry.extend(matches.iter().flat_map(|test| extension(test.name, test.revision, &test.data)));
    let target_offset = entry.len() as u16;
    entry.extend(extension("", 0, bytes_of(&[ACCEPT, 0])));
    let offsets = [target_offset, entry.len() as u16];
    entry[layout.target_offset_at..][..4].copy_from_slice(bytes_of(&offsets));
    entry
}
