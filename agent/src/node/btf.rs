//! Finds, in the kernel's BTF, where it keeps a namespace's netfilter hooks.
//!
//! aya does not expose a struct's members, so this walks the types itself. `Documentation/bpf/btf.rst` has the format.

use std::{collections::HashMap, fs, iter, path::Path};

use aya_obj::generated::{
    BTF_KIND_ARRAY, BTF_KIND_DATASEC, BTF_KIND_DECL_TAG, BTF_KIND_ENUM, BTF_KIND_ENUM64, BTF_KIND_FUNC_PROTO,
    BTF_KIND_INT, BTF_KIND_STRUCT, BTF_KIND_UNION, BTF_KIND_VAR,
};
use shunt_common::offsets::{HookOffsets, KernelOffsets};

const KERNELS_OWN: &str = "/sys/kernel/btf/vmlinux";

const STRUCTS: [&str; 8] =
    ["sock", "sock_common", "mptcp_sock", "net", "netns_nf", "nf_hook_entries", "nf_hook_entry", "nf_hook_ops"];

struct Layout<'a> {
    size: u32,
    /// In bits, by name.
    offsets: HashMap<&'a [u8], u32>,
}

type Structs<'a> = HashMap<&'static str, Layout<'a>>;

pub fn kernel_has_it() -> bool {
    Path::new(KERNELS_OWN).exists()
}

/// What the kernel lacks, or has no BTF for, is zero.
pub fn offsets() -> KernelOffsets {
    let btf = fs::read(KERNELS_OWN).unwrap_or_default();
    let structs = read(&btf).unwrap_or_default();
    KernelOffsets {
        hooks: hook_offsets(&structs).unwrap_or_default(),
        has_mptcp: structs.contains_key("mptcp_sock").into(),
        socket_error: offset(&structs, "sock", "sk_err").unwrap_or_default(),
    }
}

fn offset(structs: &Structs, name: &str, member: &str) -> Option<u32> {
    Some(structs.get(name)?.offsets.get(member.as_bytes())? / 8)
}

fn hook_offsets(structs: &Structs) -> Option<HookOffsets> {
    let offset = |name: &str, member: &str| offset(structs, name, member);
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

    pub fn name(&self) -> Option<&'a [u8]> {
        self.text(self.name)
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

fn read(btf: &[u8]) -> Option<Structs<'_>> {
    let mut found = Structs::new();
    for record in records(btf)? {
        let Record { kind, size, members, .. } = record;
        if kind == BTF_KIND_STRUCT
            && let Some(wanted) = STRUCTS.into_iter().find(|wanted| record.name() == Some(wanted.as_bytes()))
        {
            let member = |bytes| words(bytes).and_then(|[at, _, bits]| Some((record.text(at)?, bits & 0xff_ffff)));
            let offsets = members.chunks(12).filter_map(member).collect();
            found.entry(wanted).or_insert(Layout { size, offsets });
        }
    }
    Some(found)
}
