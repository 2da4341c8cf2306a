//! Gets the maps and programs into the kernel, or takes over those that are there.

use std::{fs, net::IpAddr, path::PathBuf, sync::Arc, thread};

use anyhow::{Result, bail, ensure};
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use shunt_common::{Addr, Port, routing::HookOffsets};

use super::{
    Maps, Options, Sizes, SocketLb, State, Stats,
    attach::cgroup,
    bpf::{Bytecode, Program, Programs, Role, sys},
    devices::Devices,
    host::Host,
    mounts,
    plan::stable_hash,
    resize,
};
use crate::node::{btf, kernel::Kernel, tc};

/// A datapath that is in the kernel. If it is new, it serves no Service yet.
pub struct Loaded {
    pub maps: Maps,
    pub programs: Arc<Programs>,
    pub devices: Devices,
    pub host: Host,
    /// The socket hooks can tell which pods have netfilter rules of their own.
    pub sees_pod_hooks: bool,
    pub sizes: Sizes,
    /// `None` if the socket hooks are not wanted.
    pub cgroup_root: Option<PathBuf>,
    pub stats: Arc<Stats>,
}

/// Checks the places that the options name, and changes nothing. Returns the cgroup root.
pub fn preflight(options: &Options, state: &State) -> Result<Option<PathBuf>> {
    let kernel = Kernel::running()?;
    if let Some(objection) = kernel.objection().filter(|_| kernel.is_realtime()) {
        bail!(objection);
    }
    mounts::check_bpf_root(&options.places.bpf_root)?;
    state.check_layout()?;
    // Sockets that were translated before the hooks were turned off still need them.
    let needs_hooks = options.socket_lb != SocketLb::Off || cgroup::attached(&state.links_dir()) > 0;
    needs_hooks.then(|| mounts::cgroup_root(options.places.cgroup_root.as_deref())).transpose()
}

/// The caller holds the lock. A serving datapath is changed only once the kernel has accepted the new programs.
pub fn load(options: &Options, state: &State, cgroup_root: Option<PathBuf>) -> Result<Loaded> {
    let sizes = Sizes::for_this_node(&options.sizes);
    let offsets = (options.socket_lb == SocketLb::Auto).then(readable_hook_offsets).flatten();
    let hooks = if cgroup_root.is_some() { &Program::SOCKET_HOOKS[..] } else { &[] };
    let objection = Kernel::running()?.objection();
    let verified = verified_programs(state, &sizes, (options.trace, offsets), hooks);
    let (mut maps, programs) = match (verified, objection) {
        (Err(error), Some(objection)) => {
            tracing::debug!("{error:#}");
            bail!(objection)
        }
        (Ok(verified), Some(objection)) => {
            tracing::warn!("{objection}. It accepts the programs, so shunt goes on");
            verified
        }
        (verified, None) => verified?,
    };
    let mut config = maps.read_config()?;
    let netns = sys::netns_cookie()?;
    ensure!(
        [0, netns].contains(&config.host_netns),
        "{} belongs to an agent in another network namespace: give each its own --bpf-root",
        state.pins.display()
    );

    resize::recover(&mut maps, &programs)?;
    resize::apply(&mut maps, &sizes, &programs)?;
    if config.host_netns == 0 {
        config.host_netns = netns;
        config.dsr_port = Port::new(options.dsr_port);
        // A packet keeps its tag when a veth takes it to another node on the same kernel.
        config.redirect_tag = stable_hash(&[&state.scope, &netns.to_string()]) as u16 | 0x8000;
        maps.config.put(&0, &config)?;
    }

    fs::create_dir_all(state.links_dir())?;
    let (programs, stats) = (Arc::new(programs), Arc::<Stats>::default());
    // Until the API server answers, the node has the addresses that it had.
    let node_ips = [config.node.v4, config.node.v6].into_iter().filter(|addr| *addr != Addr::ZERO).map(IpAddr::from);
    let host = Host::start(state, options)?;
    let devices = Devices::start(state, options, programs.clone(), node_ips.collect(), stats.clone(), host.clone())?;
    if let Some(root) = &cgroup_root {
        cgroup::attach(&state.links_dir(), root, &programs)?;
    }
    Ok(Loaded { maps, programs, devices, host, sees_pod_hooks: offsets.is_some(), sizes, cgroup_root, stats })
}

/// Kernel lockdown takes away the helper that follows them.
fn readable_hook_offsets() -> Option<HookOffsets> {
    let can_read = is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_probe_read_kernel);
    can_read.unwrap_or(false).then(btf::hook_offsets)?
}

/// Opens or makes the maps, and has the kernel verify the programs that will be needed at once.
fn verified_programs(
    state: &State,
    sizes: &Sizes,
    (trace, offsets): (bool, Option<HookOffsets>),
    hooks: &[Program],
) -> Result<(Maps, Programs)> {
    let (bytecode, folder) = (Bytecode::parse(trace, offsets)?, state.maps_dir());
    if !folder.exists() {
        Maps::create(&folder, &bytecode, sizes)?;
    }
    let maps = Maps::open(&folder)?;
    bytecode.add_maps(&folder)?;
    let programs = bytecode.link(&folder)?;
    // Once a `u32` filter has come before shunt's, there is no time to verify the action that gets ahead of it.
    let roles = if tc::has_tcx() { &[Role::Classifier][..] } else { &[Role::Classifier, Role::Action] };
    let verify = |program| roles.iter().try_for_each(|&role| programs.get_as(program, role).map(drop));
    thread::scope(|scope| {
        let ingress = scope.spawn(|| verify(Program::Ingress));
        verify(Program::Egress)?;
        hooks.iter().try_for_each(|&hook| programs.get(hook).map(drop))?;
        ingress.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    Ok((maps, programs))
}
