//! Finds, in the kernel's BTF, where it keeps a namespace's netfilter hooks and a socket's options.
//!
//! aya does not expose a struct's members, so this walks the types itself. `Documentation/bpf/btf.rst` has the format.

use std::{collections::HashMap, fs, iter, path::Path};

use aya_obj::generated::{
    BTF_KIND_ARRAY, BTF_KIND_DATASEC, BTF_KIND_DECL_TAG, BTF_KIND_ENUM, BTF_KIND_ENUM64, BTF_KIND_FUNC_PROTO,
    BTF_KIND_INT, BTF_KIND_STRUCT, BTF_KIND_UNION, BTF_KIND_VAR,
};
use shunt_common::offsets::{HookOffsets, KernelOffsets, SocketBit};

const KERNELS_OWN: &str = "/sys/kernel/btf/vmlinux";

const STRUCTS: [&str; 10] = [
    "sock",
    "sock_common",
    "inet_sock",
    "ipv6_pinfo",
    "mptcp_sock",
    "net",
    "netns_nf",
    "nf_hook_entries",
    "nf_hook_entry",
    "nf_hook_ops",
];
/// Since Linux 6.6 and 6.7, these say where the two options are in `inet_flags`.
const CONSTANTS: [&str; 2] = ["INET_FLAGS_RECVERR", "INET_FLAGS_RECVERR6"];

struct Layout<'a> {
    size: u32,
    /// In bits, by name.
    offsets: HashMap<&'a [u8], u32>,
}

#[derive(Default)]
struct Types<'a> {
    structs: HashMap<&'static str, Layout<'a>>,
    constants: HashMap<&'static str, u32>,
}

impl Types<'_> {
    fn bit(&self, name: &str, member: &str) -> Option<u32> {
        self.structs.get(name)?.offsets.get(member.as_bytes()).copied()
    }

    fn inet_flag(&self, constant: &str) -> Option<SocketBit> {
        Some(SocketBit { pointer: 0, bit: self.bit("inet_sock", "inet_flags")? + self.constants.get(constant)? })
    }
}

pub fn kernel_has_it() -> bool {
    Path::new(KERNELS_OWN).exists()
}

/// What the kernel lacks, or has no BTF for, is zero.
pub fn offsets() -> KernelOffsets {
    let btf = fs::read(KERNELS_OWN).unwrap_or_default();
    let types = read(&btf).unwrap_or_default();
    let old_v4 = || Some(SocketBit { pointer: 0, bit: types.bit("inet_sock", "recverr")? });
    let old_v6 =
        || Some(SocketBit { pointer: types.bit("inet_sock", "pinet6")? / 8, bit: types.bit("ipv6_pinfo", "recverr")? });
    let [v4, v6] = CONSTANTS.map(|constant| types.inet_flag(constant));
    KernelOffsets {
        hooks: hook_offsets(&types).unwrap_or_default(),
        recverr: [v4.or_else(old_v4), v6.or_else(old_v6)].map(Option::unwrap_or_default),
        has_mptcp: types.structs.contains_key("mptcp_sock").into(),
    }
}

fn hook_offsets(types: &Types) -> Option<HookOffsets> {
    let offset = |name: &str, member: &str| Some(types.bit(name, member)? / 8);
    let output_hooks = |family| {
        let place = libc::NF_INET_LOCAL_OUT as u32 * size_of::<u64>() as u32;
        Some(offset("net", "nf")? + offset("netns_nf", family)? + place)
    };
    Some(HookOffsets {
        net: offset("sock", "__sk_common")? + offset("sock_common", "skc_net")?,
        v4_output_hooks: output_hooks("hooks_ipv4")?,
        v6_output_hooks: output_hooks("hooks_ipv6")?,
        // A pointer to each hook's description follows the array of hooks.
        only_ops: offset("nf_hook_entries", "hooks")? + types.structs.get("nf_hook_entry")?.size,
        priority: offset("nf_hook_ops", "priority")?,
    })
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u32; N]> {
    bytes.get(..4 * N).map(bytemuck::pod_read_unaligned)
}

/// One type, as BTF stores it.
pub struct Record<'a> {
    /// Its place in the BTF, in bytes.
    pub at: usize,
    pub kind: u32,
    name: u32,
    /// For a function, the id of its prototype. Ids count records from 1.
    pub size: u32,
    members: &'a [u8],
    strings: &'a [u8],
}

impl<'a> Record<'a> {
    fn text(&self, at: u32) -> Option<&'a [u8]> {
        self.strings.get(at as usize..)?.split(|byte| *byte == 0).next()
    }

    /// Of a prototype.
    pub fn first_parameter(&self) -> Option<&'a [u8]> {
        self.text(words::<1>(self.members)?[0])
    }
}

pub fn records(btf: &[u8]) -> Option<impl Iterator<Item = Record<'_>>> {
    let [_, header_len, types_at, types_len, strings_at] = words(btf)?.map(|word| word as usize);
    let (strings, mut next) = (btf.get(header_len + strings_at..)?, header_len + types_at);
    let types = btf.get(..next + types_len)?;
    Some(iter::from_fn(move || {
        let (at, [name, info, size]) = (next, words(types.get(next..)?)?);
        let (kind, count) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
        next += 12
            + match kind {
                BTF_KIND_INT | BTF_KIND_VAR | BTF_KIND_DECL_TAG => 4,
                BTF_KIND_ARRAY => 12,
                BTF_KIND_ENUM | BTF_KIND_FUNC_PROTO => 8 * count,
                BTF_KIND_STRUCT | BTF_KIND_UNION | BTF_KIND_DATASEC | BTF_KIND_ENUM64 => 12 * count,
                _ => 0,
            };
        Some(Record { at, kind, name, size, members: types.get(at + 12..next)?, strings })
    }))
}

fn read(btf: &[u8]) -> Option<Types<'_>> {
    let mut found = Types::default();
    for record in records(btf)? {
        let Record { kind, size, members, .. } = record;
        let is_named = |at, wanted: &str| record.text(at) == Some(wanted.as_bytes());
        if kind == BTF_KIND_STRUCT
            && let Some(wanted) = STRUCTS.into_iter().find(|wanted| is_named(record.name, wanted))
        {
            let member = |bytes| words(bytes).and_then(|[at, _, bits]| Some((record.text(at)?, bits & 0xff_ffff)));
            let offsets = members.chunks(12).filter_map(member).collect();
            found.structs.entry(wanted).or_insert(Layout { size, offsets });
        }
        for [at, value] in members.chunks(8).filter(|_| kind == BTF_KIND_ENUM).filter_map(words) {
            let wanted = CONSTANTS.into_iter().find(|wanted| is_named(at, wanted));
            found.constants.extend(wanted.map(|wanted| (wanted, value)));
        }
    }
    Some(found)
}
