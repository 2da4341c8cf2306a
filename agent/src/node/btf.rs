//! Finds, in the kernel's BTF, where it keeps a namespace's netfilter hooks and a socket's options.
//!
//! aya does not expose a struct's members, so this walks the types itself. `Documentation/bpf/btf.rst` has the format.

use std::{collections::HashMap, fs};

use aya_obj::generated::{
    BTF_KIND_ARRAY, BTF_KIND_DATASEC, BTF_KIND_DECL_TAG, BTF_KIND_ENUM, BTF_KIND_ENUM64, BTF_KIND_FUNC_PROTO,
    BTF_KIND_INT, BTF_KIND_STRUCT, BTF_KIND_UNION, BTF_KIND_VAR,
};
use shunt_common::offsets::{HookOffsets, KernelOffsets, SocketBit};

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

/// What the kernel lacks, or has no BTF for, is zero.
pub fn offsets() -> KernelOffsets {
    let btf = fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default();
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

fn read(btf: &[u8]) -> Option<Types<'_>> {
    let [_, header_len, types_at, types_len, strings_at] = words(btf)?.map(|word| word as usize);
    let strings = btf.get(header_len + strings_at..)?;
    let name = |at: u32| strings.get(at as usize..)?.split(|byte| *byte == 0).next();
    let (mut types, mut found) = (btf.get(header_len + types_at..)?.get(..types_len)?, Types::default());
    while let Some([name_at, info, size]) = words(types) {
        let (kind, count) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
        let extra = match kind {
            BTF_KIND_INT | BTF_KIND_VAR | BTF_KIND_DECL_TAG => 4,
            BTF_KIND_ARRAY => 12,
            BTF_KIND_ENUM | BTF_KIND_FUNC_PROTO => 8 * count,
            BTF_KIND_STRUCT | BTF_KIND_UNION | BTF_KIND_DATASEC | BTF_KIND_ENUM64 => 12 * count,
            _ => 0,
        };
        let (members, rest) = types.get(12..)?.split_at_checked(extra)?;
        if kind == BTF_KIND_STRUCT
            && let Some(wanted) = STRUCTS.into_iter().find(|wanted| name(name_at) == Some(wanted.as_bytes()))
        {
            let member = |bytes| words(bytes).and_then(|[at, _, bits]| Some((name(at)?, bits & 0xff_ffff)));
            let offsets = members.chunks(12).filter_map(member).collect();
            found.structs.entry(wanted).or_insert(Layout { size, offsets });
        }
        for [at, value] in members.chunks(8).filter(|_| kind == BTF_KIND_ENUM).filter_map(words) {
            let wanted = CONSTANTS.into_iter().find(|wanted| name(at) == Some(wanted.as_bytes()));
            found.constants.extend(wanted.map(|wanted| (wanted, value)));
        }
        types = rest;
    }
    Some(found)
}
