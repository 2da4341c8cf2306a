//! The agent that a command looks at, dead or alive.

use std::{fs, io, path::PathBuf};

use anyhow::{Result, bail, ensure};
use shunt_services::ServiceName;

use crate::{
    api,
    api::Snapshot,
    datapath::{Maps, Places, Report, State},
};

pub struct Agent {
    pub state: State,
    pub maps: Maps,
    /// `None` before the first sync, or if the run directory is not the agent's.
    pub report: Option<Report>,
    socket: PathBuf,
}

impl Agent {
    pub fn open(places: &Places, proxy_name: Option<&str>) -> Result<Self> {
        Self::of(places, Self::choose(places, proxy_name)?)
    }

    pub fn of(places: &Places, state: State) -> Result<Self> {
        let socket = api::socket_path(places, state.proxy_name().as_deref());
        Ok(Self { maps: state.open_maps()?, report: state.read_report(), state, socket })
    }

    /// The named agent; else the unnamed one if it is there; else the only one.
    pub fn choose(places: &Places, proxy_name: Option<&str>) -> Result<State> {
        let state = State::new(places, proxy_name);
        if fs::metadata(state.maps_dir()).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
            bail!("cannot look in {}: run this as root, or in the agent's pod", state.pins.display());
        }
        if proxy_name.is_some() || state.pins.exists() {
            return Ok(state);
        }
        let mut named = State::all(places)?;
        named.retain(|state| state.pins.exists());
        let names: Vec<_> = named.iter().filter_map(State::proxy_name).collect();
        ensure!(named.len() < 2, "this node has the agents {}: choose with --service-proxy-name", names.join(", "));
        Ok(named.pop().unwrap_or(state))
    }

    /// The agent's own view of all Services, or of one.
    pub fn view(&self, only: Option<&str>) -> Result<Snapshot> {
        // Otherwise the socket could be that of `shunt serve`.
        ensure!(self.state.is_agent_running(), "the agent is not running");
        let only =
            only.and_then(|name| name.split_once('/')).map(|(namespace, name)| ServiceName::new(namespace, name));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(api::fetch(&self.socket, only.as_ref()))
    }
}
