//! Finds, in the kernel's BTF, where a network namespace keeps its netfilter hooks.
//!
//! aya does not expose a struct's members, so this walks the types itself. `Documentation/bpf/btf.rst` has the format.

use std::{collections::HashMap, fs};

use aya_obj::generated::{
    BTF_KIND_ARRAY, BTF_KIND_DATASEC, BTF_KIND_DECL_TAG, BTF_KIND_ENUM, BTF_KIND_ENUM64, BTF_KIND_FUNC_PROTO,
    BTF_KIND_INT, BTF_KIND_STRUCT, BTF_KIND_UNION, BTF_KIND_VAR,
};
use shunt_common::routing::HookOffsets;

const STRUCTS: [&str; 7] =
    ["sock", "sock_common", "net", "netns_nf", "nf_hook_entries", "nf_hook_entry", "nf_hook_ops"];

struct Layout<'a> {
    size: u32,
    /// In bytes, by name.
    offsets: HashMap<&'a [u8], u32>,
}

/// `None` if the kernel has no BTF, or no netfilter.
pub fn hook_offsets() -> Option<HookOffsets> {
    let btf = fs::read("/sys/kernel/btf/vmlinux").ok()?;
    let structs = layouts(&btf)?;
    let offset = |name: &str, member: &str| structs.get(name)?.offsets.get(member.as_bytes()).copied();
    let output_hooks = |family| {
        let place = libc::NF_INET_LOCAL_OUT as u32 * size_of::<u64>() as u32;
        Some(offset("net", "nf")? + offset("netns_nf", family)? + place)
    };
    Some(HookOffsets {
        net: offset("sock", "__sk_common")? + offset("sock_common", "skc_net")?,
        v4_output_hooks: output_hooks("hooks_ipv4")?,
        v6_output_hooks: output_hooks("hooks_ipv6")?,
        // A pointer to each hook's description follows the array of hooks.
        only_ops: offset("nf_hook_entries", "hooks")? + structs.get("nf_hook_entry")?.size,
        priority: offset("nf_hook_ops", "priority")?,
    })
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u32; N]> {
    bytes.get(..4 * N).map(bytemuck::pod_read_unaligned)
}

fn layouts(btf: &[u8]) -> Option<HashMap<&'static str, Layout<'_>>> {
    let [_, header_len, types_at, types_len, strings_at] = words(btf)?.map(|word| word as usize);
    let strings = btf.get(header_len + strings_at..)?;
    let name = |at: u32| strings.get(at as usize..)?.split(|byte| *byte == 0).next();
    let (mut types, mut found) = (btf.get(header_len + types_at..)?.get(..types_len)?, HashMap::new());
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
            let member = |bytes| words(bytes).and_then(|[at, _, bits]| Some((name(at)?, (bits & 0xff_ffff) / 8)));
            found.entry(wanted).or_insert(Layout { size, offsets: members.chunks(12).filter_map(member).collect() });
        }
        types = rest;
    }
    Some(found)
}
