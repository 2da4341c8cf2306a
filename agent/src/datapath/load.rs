//! Gets the maps and programs into the kernel, or takes over those that are there.

use std::{fs, net::IpAddr, path::PathBuf, sync::Arc, thread};

use anyhow::{Result, ensure};
use shunt_common::{Addr, Port};

use super::{
    Maps, Options, Sizes, SocketLb, State, Stats,
    attach::cgroup,
    bpf::{Bytecode, Program, Programs, sys},
    devices::Devices,
    mounts,
    plan::stable_hash,
    resize,
};

/// A datapath that is in the kernel. If it is new, it serves no Service yet.
pub struct Loaded {
    pub maps: Maps,
    pub programs: Arc<Programs>,
    pub devices: Devices,
    pub sizes: Sizes,
    /// `None` if the socket hooks are not wanted.
    pub cgroup_root: Option<PathBuf>,
    pub stats: Arc<Stats>,
}

/// Checks the places that the options name, and changes nothing. Returns the cgroup root.
pub fn preflight(options: &Options, state: &State) -> Result<Option<PathBuf>> {
    mounts::check_bpf_root(&options.places.bpf_root)?;
    state.check_layout()?;
    // Sockets that were translated before the hooks were turned off still need them.
    let needs_hooks = options.socket_lb != SocketLb::Off || cgroup::attached(&state.links_dir()) > 0;
    needs_hooks.then(|| mounts::cgroup_root(options.places.cgroup_root.as_deref())).transpose()
}

/// The caller holds the lock. A serving datapath is changed only once the kernel has accepted the new programs.
pub fn load(options: &Options, state: &State, cgroup_root: Option<PathBuf>) -> Result<Loaded> {
    let sizes = Sizes::for_this_node(&options.sizes);
    let (mut maps, programs) = open_or_create(state, &sizes, options.trace)?;
    let mut config = maps.read_config()?;
    let netns = sys::netns_cookie()?;
    ensure!(
        [0, netns].contains(&config.host_netns),
        "{} belongs to an agent in another network namespace: give each its own --bpf-root",
        state.pins.display()
    );
    let hooks = if cgroup_root.is_some() { &Program::SOCKET_HOOKS[..] } else { &[] };
    let verify = |list: &[Program]| list.iter().try_for_each(|program| programs.get(*program).map(drop));
    thread::scope(|scope| {
        let ingress = scope.spawn(|| verify(&[Program::Ingress]));
        verify(&[Program::Egress]).and_then(|()| verify(hooks))?;
        ingress.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;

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
    let devices = Devices::start(state, options, programs.clone(), node_ips.collect(), stats.clone())?;
    if let Some(root) = &cgroup_root {
        cgroup::attach(&state.links_dir(), root, &programs)?;
    }
    Ok(Loaded { maps, programs, devices, sizes, cgroup_root, stats })
}

pub fn open_or_create(state: &State, sizes: &Sizes, trace: bool) -> Result<(Maps, Programs)> {
    let (bytecode, folder) = (Bytecode::parse(trace)?, state.maps_dir());
    if !folder.exists() {
        Maps::create(&folder, &bytecode, sizes)?;
    }
    Ok((Maps::open(&folder)?, bytecode.link(&folder)?))
}
