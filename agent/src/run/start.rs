//! Start-up. The programs load while the lists download, and a start that fails leaves the node as it was.

use std::{
    thread::{self, JoinHandle},
    time::Instant,
};

use anyhow::{Context, Result};
use shunt_services::{Delta, Watcher};
use tokio::{
    io::unix::AsyncFd,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use super::{Agent, TICK, memory, peer_watch::PeerWatch};
use crate::{
    api,
    config::Settings,
    datapath::{Datapath, Forwarding, Loaded, State, bpf::Program, cleanup, load},
    health::{DatapathMetrics, Health},
};

pub fn run(mut settings: Settings) -> Result<()> {
    memory::keep_the_heap_small();
    let state = State::new(&settings.datapath.places, settings.datapath.proxy_name.as_deref());
    let cgroup_root = load::preflight(&settings.datapath, &state)?;
    let _lock = state.lock()?;
    let is_adopting = state.is_serving();
    let had_pins = state.maps_dir().exists();
    if is_adopting {
        // Giving up would gain nothing: the datapath is serving meanwhile.
        settings.view.node_wait = None;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut loader = None;
    let result = runtime.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::select! {
            result = start(settings, &state, cgroup_root, is_adopting, &mut loader) => return result,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping; the datapath keeps serving until `shunt cleanup`");
        Ok(())
    });
    runtime.shutdown_background();
    if result.is_err() && !is_adopting && (!had_pins || loader.is_some()) && !state.is_serving() {
        let _ = loader.map(JoinHandle::join);
        cleanup::remove(&state).unwrap_or_else(|error| tracing::error!("cannot undo the failed start: {error:#}"));
    }
    result
}

async fn start(
    settings: Settings,
    state: &State,
    cgroup_root: Option<std::path::PathBuf>,
    is_adopting: bool,
    loader: &mut Option<JoinHandle<()>>,
) -> Result<()> {
    let Settings { source, view, datapath: options, health, host } = settings;
    crate::doctor::remember_source(state, &source, &view);
    let mut watcher = Watcher::start(source, view).await?;
    let wants_dsr = options.forwarding != Forwarding::Snat;
    watcher.watch_peers(wants_dsr);
    let health = Health::start(health)?;
    let api = api::Server::start(&api::socket_path(&options.places, options.proxy_name.as_deref()), watcher.view())?;

    let (sender, loaded) = oneshot::channel();
    let (for_loader, state_for_loader) = (options.clone(), state.clone());
    let load = move || drop(sender.send(load::load(&for_loader, &state_for_loader, cgroup_root)));
    *loader = Some(thread::Builder::new().name("loader".into()).spawn(load)?);
    let (loaded, mut first) = load_while_listing(loaded, &mut watcher).await?;
    if options.trace {
        log_datapath(&loaded)?;
    }

    health.register(DatapathMetrics::new(state.clone(), loaded.sizes, loaded.stats.clone()));
    let datapath = Datapath::new(options.clone(), state.clone(), loaded)?;
    let peers = PeerWatch::new(&datapath, options.dsr_port, wants_dsr)?;
    let check_interval = options.check_interval;
    let mut agent = Agent {
        watcher,
        datapath,
        health,
        api,
        peers,
        check_interval,
        next_check: Instant::now(),
        is_yielding_ports: false,
        assessment: None,
    };
    agent.yield_ports_if_asked()?;
    if is_adopting {
        tracing::info!("took over the pinned datapath, which keeps serving until the lists are complete");
        agent.health.adopted();
    }
    // Nothing is written, and so nothing pruned, before the view is complete.
    let first = loop {
        tokio::select! {
            biased;
            Some(delta) = async { first.take() } => break delta,
            delta = agent.watcher.next() => break delta?,
            happening = agent.datapath.happening() => agent.notice(happening?),
            () = tokio::time::sleep(TICK) => agent.yield_ports_if_asked()?,
        }
    };
    agent.sync(&first)?;
    drop(first);
    host.apply(&state.run_dir);
    memory::release_what_start_up_used();
    agent.serve().await
}

/// Returns the first delta too, if it came first.
async fn load_while_listing(
    mut loaded: oneshot::Receiver<Result<Loaded>>,
    watcher: &mut Watcher,
) -> Result<(Loaded, Option<Delta>)> {
    let mut first = None;
    loop {
        tokio::select! {
            loaded = &mut loaded => return Ok((loaded.context("the loader stopped")??, first)),
            delta = watcher.next(), if first.is_none() => first = Some(delta?),
        }
    }
}

fn log_datapath(loaded: &Loaded) -> Result<()> {
    let logger = aya_log::EbpfLogger::init_from_id(loaded.programs.info(Program::Ingress)?.id)?;
    // SAFETY: the logger owns its descriptor, which stays open and the same for as long as the logger lives.
    let mut logger = unsafe { AsyncFd::register(logger) }.map_err(std::io::Error::from)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = logger.readable_mut().await {
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    });
    Ok(())
}
