//! The embedded programs, and how they get into the kernel.
//!
//! This uses aya's object parser but not its loader, which first parses the kernel's BTF. These programs need none,
//! and parsing it would take more memory than the rest of the agent.

use std::{
    collections::{HashMap, HashSet},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::Path,
    sync::{Mutex, OnceLock},
};

use anyhow::{Context, Result, anyhow};
use aya_obj::{
    EbpfSectionKind, Object,
    btf::BtfFeatures,
    generated::{bpf_attach_type, bpf_map_type, bpf_prog_type},
};
use bytemuck::bytes_of;
use shunt_common::routing::HookOffsets;

use super::{
    sys::{self, Elements, MapInfo, ProgramCode, ProgramInfo},
    table::outer_pin,
};

#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static OBJECT: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/shunt.bpf.o")));

/// aya-log's ring buffer.
const LOG_MAP: &str = "AYA_LOGS";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Program {
    Connect4,
    Connect6,
    SendMsg4,
    SendMsg6,
    RecvMsg4,
    RecvMsg6,
    PeerName4,
    PeerName6,
    Release,
    Ingress,
    Egress,
    IngressL3,
    EgressL3,
    ArmTimer,
}

/// How the kernel is to run a packet program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// From TCX, or as a `bpf` filter.
    Classifier,
    /// As another kind of filter's action.
    Action,
}

impl Program {
    /// Those that undo a translation come first, so that nothing is translated before it can be hidden.
    pub const SOCKET_HOOKS: [Self; 9] = [
        Self::Release,
        Self::PeerName4,
        Self::PeerName6,
        Self::RecvMsg4,
        Self::RecvMsg6,
        Self::SendMsg4,
        Self::SendMsg6,
        Self::Connect4,
        Self::Connect6,
    ];
    pub const PACKET_PROGRAMS: [Self; 5] =
        [Self::Ingress, Self::Egress, Self::IngressL3, Self::EgressL3, Self::ArmTimer];

    pub fn name(self) -> &'static str {
        self.describe().0
    }

    pub fn cgroup_hook(self) -> Option<bpf_attach_type> {
        self.describe().1
    }

    fn describe(self) -> (&'static str, Option<bpf_attach_type>) {
        use bpf_attach_type::*;
        match self {
            Self::Connect4 => ("shunt_connect4", Some(BPF_CGROUP_INET4_CONNECT)),
            Self::Connect6 => ("shunt_connect6", Some(BPF_CGROUP_INET6_CONNECT)),
            Self::SendMsg4 => ("shunt_sendmsg4", Some(BPF_CGROUP_UDP4_SENDMSG)),
            Self::SendMsg6 => ("shunt_sendmsg6", Some(BPF_CGROUP_UDP6_SENDMSG)),
            Self::RecvMsg4 => ("shunt_recvmsg4", Some(BPF_CGROUP_UDP4_RECVMSG)),
            Self::RecvMsg6 => ("shunt_recvmsg6", Some(BPF_CGROUP_UDP6_RECVMSG)),
            Self::PeerName4 => ("shunt_peername4", Some(BPF_CGROUP_INET4_GETPEERNAME)),
            Self::PeerName6 => ("shunt_peername6", Some(BPF_CGROUP_INET6_GETPEERNAME)),
            Self::Release => ("shunt_release", Some(BPF_CGROUP_INET_SOCK_RELEASE)),
            Self::Ingress => ("shunt_ingress", None),
            Self::Egress => ("shunt_egress", None),
            Self::IngressL3 => ("shunt_in_l3", None),
            Self::EgressL3 => ("shunt_out_l3", None),
            Self::ArmTimer => ("shunt_arm", None),
        }
    }
}

/// The parsed object, with its types in the kernel.
pub struct Bytecode {
    object: Object,
    btf: OwnedFd,
}

impl Bytecode {
    /// Without `offsets`, the socket hooks do not look at a pod's netfilter hooks.
    pub fn parse(trace: bool, offsets: Option<HookOffsets>) -> Result<Self> {
        let mut object = Object::parse(&OBJECT.0)?;
        let level = if trace { u8::MAX } else { 0 };
        let offsets = offsets.unwrap_or_default();
        let globals = [(aya_log::LEVEL, (bytes_of(&level), true)), ("HOOK_OFFSETS", (bytes_of(&offsets), true))];
        object.patch_map_data(globals.into_iter().collect())?;
        // Every supported kernel has these features.
        let features = BtfFeatures::new(true, true, true, false, true, true, true, true);
        let btf = object.fixup_and_sanitize_btf(&features)?.context("the bytecode has no BTF")?.to_bytes();
        let btf =
            sys::load_btf(&btf).context("the kernel refused the programs' types (shunt needs root, or CAP_BPF)")?;
        if let Some(log) = object.maps.get_mut(LOG_MAP).filter(|_| !trace) {
            log.set_max_entries(0);
        }
        Ok(Self { object, btf })
    }

    /// Maps that hold nothing worth keeping belong to one set of programs.
    fn is_pinned(name: &str, map: &aya_obj::Map) -> bool {
        map.section_kind() == EbpfSectionKind::BtfMaps && name != "scratch"
    }

    /// Makes and pins every lasting map. `tables` gives the names and sizes of the maps in an outer map's slots.
    pub fn create_maps(&self, folder: &Path, tables: impl Fn(&str) -> Vec<(String, u32)>) -> Result<()> {
        for (name, map) in self.object.maps.iter().filter(|(name, map)| Self::is_pinned(name, map)) {
            let Some(mut inner) = map.inner() else {
                sys::pin(self.create(name, map, None)?.as_fd(), &folder.join(name))?;
                continue;
            };
            let mut filling = Vec::new();
            for (name, capacity) in tables(name) {
                inner.set_max_entries(capacity);
                let table = self.create(&name, &inner, None)?;
                sys::pin(table.as_fd(), &folder.join(name))?;
                filling.push(table);
            }
            let outer = self.create(name, map, filling.first().map(AsFd::as_fd))?;
            sys::pin(outer.as_fd(), &outer_pin(folder, name))?;
        }
        Ok(())
    }

    /// Adds the maps that the release which made `folder` did not have. They start empty, and the agent fills them.
    pub fn add_maps(&self, folder: &Path) -> Result<()> {
        for name in ["routing", "ipsec"].into_iter().filter(|name| !folder.join(name).exists()) {
            let map = self.object.maps.get(name).context("the bytecode lacks a map")?;
            sys::pin(self.create(name, map, None)?.as_fd(), &folder.join(name))?;
        }
        Ok(())
    }

    fn create(&self, name: &str, map: &aya_obj::Map, inner: Option<BorrowedFd>) -> Result<OwnedFd> {
        let mut shape = MapInfo::named(name);
        (shape.kind, shape.flags, shape.max_entries) = (map.map_type(), map.map_flags(), map.max_entries());
        (shape.key_size, shape.value_size) = (map.key_size(), map.value_size());
        let is = |kind: bpf_map_type| shape.kind == kind as u32;
        let mut btf = None;
        if is(bpf_map_type::BPF_MAP_TYPE_RINGBUF) {
            let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?.unwrap_or(4096);
            (shape.key_size, shape.value_size, shape.max_entries) = (0, 0, shape.max_entries.max(page as u32));
        } else if let aya_obj::Map::Btf(map) = map
            // The kernel needs types to find a timer or to store a value in a socket; elsewhere they serve bpftool.
            && (is(bpf_map_type::BPF_MAP_TYPE_HASH) || is(bpf_map_type::BPF_MAP_TYPE_SK_STORAGE))
        {
            (shape.btf_key, shape.btf_value) = (map.def.btf_key_type_id, map.def.btf_value_type_id);
            btf = Some(self.btf.as_fd());
        }
        sys::create_map(&shape, btf, inner).with_context(|| format!("cannot make the map {name}"))
    }

    /// Binds the programs to the maps that are pinned in `folder`.
    pub fn link(mut self, folder: &Path) -> Result<Programs> {
        let maps = std::mem::take(&mut self.object.maps);
        let mut bound = Vec::new();
        for (name, map) in &maps {
            let fd = match (Self::is_pinned(name, map), map.inner()) {
                (false, _) => self.create_private(name, map)?,
                (true, inner) => {
                    let pin = if inner.is_some() { outer_pin(folder, name) } else { folder.join(name) };
                    sys::open_pinned(&pin).with_context(|| format!("cannot open the map {}", pin.display()))?
                }
            };
            bound.push((name.as_str(), fd, map));
        }
        let text: HashSet<_> = self.object.functions.keys().map(|(section, _)| *section).collect();
        self.object.relocate_maps(bound.iter().map(|(name, fd, map)| (*name, fd.as_raw_fd(), *map)), &text)?;
        self.object.relocate_calls(&text)?;

        let (mut programs, has_actions) = (HashMap::new(), !crate::node::tc::has_tcx());
        for program in Program::SOCKET_HOOKS.into_iter().chain(Program::PACKET_PROGRAMS) {
            let key = self.object.programs.get(program.name()).map(aya_obj::Program::function_key);
            let function = key.and_then(|key| self.object.functions.remove(&key));
            let mut function = function.context("the bytecode lacks a program")?;
            // An empty `asm!` leaves two lines at one instruction, which the kernel refuses.
            function.line_info.line_info.dedup_by_key(|line| line.insn_off);
            if has_actions && program.cgroup_hook().is_none() {
                programs.insert((program, Role::Action), (Mutex::new(Some(function.clone())), OnceLock::new()));
            }
            programs.insert((program, Role::Classifier), (Mutex::new(Some(function)), OnceLock::new()));
        }
        let maps = bound.into_iter().map(|(_, fd, _)| fd).collect();
        Ok(Programs { programs, license: self.object.license, btf: self.btf, _maps: maps })
    }

    fn create_private(&self, name: &str, map: &aya_obj::Map) -> Result<OwnedFd> {
        let fd = self.create(name, map, None)?;
        if !map.data().is_empty() {
            Elements::new(fd.as_fd(), &sys::info(fd.as_fd())?, 1).update(bytes_of(&0_u32), map.data(), 0)?;
        }
        if map.section_kind() == EbpfSectionKind::Rodata {
            sys::freeze(fd.as_fd())?;
        }
        Ok(fd)
    }
}

/// Dropped once the kernel has seen it.
type Code = Mutex<Option<aya_obj::Function>>;
type Verified = OnceLock<Result<OwnedFd, String>>;

/// Programs that are bound to their maps. Each is verified when it is first needed.
pub struct Programs {
    programs: HashMap<(Program, Role), (Code, Verified)>,
    license: std::ffi::CString,
    btf: OwnedFd,
    /// The instructions name these by descriptor.
    _maps: Vec<OwnedFd>,
}

impl Programs {
    pub fn get(&self, program: Program) -> Result<BorrowedFd<'_>> {
        self.get_as(program, Role::Classifier)
    }

    /// Actions exist only on a kernel without TCX.
    pub fn get_as(&self, program: Program, role: Role) -> Result<BorrowedFd<'_>> {
        let (code, loaded) = self.programs.get(&(program, role)).context("the program cannot run as an action")?;
        let loaded = loaded.get_or_init(|| {
            let function = code.lock().ok().and_then(|mut code| code.take()).ok_or("an earlier attempt failed")?;
            self.load(program, role, &function).map_err(|error| error.to_string())
        });
        let name = program.name();
        loaded.as_ref().map(AsFd::as_fd).map_err(|error| anyhow!("the kernel refused the program {name}: {error}"))
    }

    pub fn info(&self, program: Program) -> Result<ProgramInfo> {
        Ok(sys::info(self.get(program)?)?)
    }

    fn load(&self, program: Program, role: Role, function: &aya_obj::Function) -> std::io::Result<OwnedFd> {
        sys::load_program(&ProgramCode {
            name: program.name(),
            kind: match program.cgroup_hook() {
                Some(_) if program == Program::Release => bpf_prog_type::BPF_PROG_TYPE_CGROUP_SOCK,
                Some(_) => bpf_prog_type::BPF_PROG_TYPE_CGROUP_SOCK_ADDR,
                None if role == Role::Action => bpf_prog_type::BPF_PROG_TYPE_SCHED_ACT,
                None => bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS,
            },
            hook: program.cgroup_hook(),
            license: &self.license,
            instructions: &function.instructions,
            btf: self.btf.as_fd(),
            functions: (function.func_info_rec_size, &function.func_info.func_info_bytes()),
            lines: (function.line_info_rec_size, &function.line_info.line_info_bytes()),
        })
    }
}
