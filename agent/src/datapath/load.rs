//! Gets the maps and programs into the kernel, or takes over those that are there.

use std::{fs, net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::{Result, bail, ensure};
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use shunt_common::{Addr, Port, node::Config, offsets::KernelOffsets};

use super::{
    flows::conntrack::{Conntrack, Room},
    host::{devices::Devices, follower::Host},
    kernel::{
        affinity,
        attach::cgroup,
        bpf::{Constants, Map, Program, Programs, Role, sys},
        layout::{self, Prepared},
        maps::{FlowMaps, Maps},
        mounts, rival,
        state::State,
    },
    options::{Algorithm, Forwarding, Options, Routing, SocketLb},
    services::{
        netfilter::{self, Netfilter},
        stats::Stats,
    },
    sizes::Sizes,
};
use crate::node::{btf, kernel::Kernel, tc};

/// A datapath that is in the kernel. If it is new, it serves no Service yet.
pub struct Loaded {
    pub programs: Arc<Programs>,
    pub devices: Devices,
    pub host: Host,
    pub room: Room,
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
    if let Some(objection) = kernel.objection().filter(|_| !kernel.is_safe_to_try()) {
        bail!(objection);
    }
    mounts::check_bpf_root(&options.places.bpf_root)?;
    state.find_known()?;
    // Sockets that were translated before the hooks were turned off still need them.
    let needs_hooks = options.socket_lb != SocketLb::Off || cgroup::attached(&state.links_dir()) > 0;
    needs_hooks.then(|| mounts::cgroup_root(options.places.cgroup_root.as_deref())).transpose()
}

/// The caller holds the lock. A serving datapath is changed only once the kernel has accepted the new programs.
///
/// A kernel that is too old gets one sentence, not the verifier's log.
pub fn load(options: &Options, state: &State, cgroup_root: Option<PathBuf>) -> Result<(Loaded, Netfilter)> {
    match (load_and_attach(options, state, cgroup_root), Kernel::running()?.objection()) {
        (Err(error), Some(objection)) => {
            tracing::debug!("{error:#}");
            bail!(objection)
        }
        (Ok(loaded), Some(objection)) => {
            tracing::warn!("{objection}. It accepts the programs, so shunt goes on");
            Ok(loaded)
        }
        (loaded, None) => loaded,
    }
}

fn load_and_attach(options: &Options, state: &State, cgroup_root: Option<PathBuf>) -> Result<(Loaded, Netfilter)> {
    let sizes = Sizes::for_this_node(&options.sizes);
    let netns = sys::netns_cookie()?;
    check_owner(state, netns)?;
    let mut offsets = readable_offsets();
    if options.socket_lb != SocketLb::Auto {
        offsets.hooks = Default::default();
    }
    let hooks = if cgroup_root.is_some() { &Program::SOCKET_HOOKS[..] } else { &[] };
    let mut netfilter = Netfilter::open(&state.scope, options)?;
    netfilter.check_kernel()?;
    let Prepared { programs, upgrade } = prepare(state, Constants { trace: options.trace, offsets }, hooks)?;
    let needs_room = options.routing == Routing::Direct
        || options.forwarding != Forwarding::Snat
        || options.algorithm == Algorithm::LeastConnections;
    let conntrack = Conntrack::configure(FlowMaps::open(&state.maps_dir())?, sizes, upgrade.flows()?, needs_room)?;
    let mut maps = Maps::open(&state.maps_dir())?;
    if affinity::is_in_use(&maps)? {
        affinity::make_room(&mut maps.flows.affinity, sizes.affinity)?;
    }
    netfilter.reconcile(&mut maps)?;
    upgrade.before_attach(&maps, &programs)?;
    let mut config = maps.read_config()?;
    if config.host_netns == 0 {
        config.host_netns = netns;
        config.dsr_port = Port::new(options.dsr_port);
        config.redirect_tag = rival::redirect_tag(state, netns);
        maps.config.put(&0, &config)?;
    }

    fs::create_dir_all(state.links_dir())?;
    let (programs, stats) = (Arc::new(programs), Arc::<Stats>::default());
    let room = conntrack.start(&programs)?;
    if netfilter.serves_dsr() {
        room.ensure()?;
    }
    // Until the API server answers, the node has the addresses that it had.
    let node_ips = [config.node.v4, config.node.v6].into_iter().filter(|addr| *addr != Addr::ZERO).map(IpAddr::from);
    let host = Host::start(state, options, netfilter.port_id()?)?;
    let devices = Devices::start(state, options, programs.clone(), node_ips.collect(), stats.clone(), host.clone())?;
    if let Some(root) = &cgroup_root {
        cgroup::attach(&state.links_dir(), root, &programs)?;
    }
    upgrade.finish(&maps)?;
    netfilter.remove_other_chains()?;
    netfilter::remove_released_table(&state.scope)?;
    let sees_pod_hooks = offsets.hooks.net != 0;
    Ok((Loaded { programs, devices, host, room, sees_pod_hooks, sizes, cgroup_root, stats }, netfilter))
}

fn check_owner(state: &State, netns: u64) -> Result<()> {
    for version in 1..=shunt_common::layout::VERSION {
        let Ok(config) = Map::<u32, Config>::open(&state.layout_dir(version).join("maps/config")) else { continue };
        ensure!(
            config.get(&0)?.is_none_or(|config| [0, netns].contains(&config.host_netns)),
            "{} belongs to an agent in another network namespace: give each its own --bpf-root",
            state.pins.display()
        );
    }
    Ok(())
}

/// Kernel lockdown takes away the helper that follows them.
fn readable_offsets() -> KernelOffsets {
    let can_read = is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_probe_read_kernel);
    let found = btf::offsets();
    if can_read.unwrap_or(false) { found } else { KernelOffsets { has_mptcp: found.has_mptcp, ..Default::default() } }
}

fn prepare(state: &State, constants: Constants, hooks: &[Program]) -> Result<Prepared> {
    let packet_programs = [Program::Ingress, Program::Egress];
    let prepared = layout::prepare(state, constants, &[&packet_programs, hooks, &[Program::Expire]].concat())?;
    if !tc::has_tcx() {
        // Once a `u32` filter has come before shunt's, there is no time to verify the action that gets ahead of it.
        packet_programs.iter().try_for_each(|&program| prepared.programs.get_as(program, Role::Action).map(drop))?;
    }
    Ok(prepared)
}
