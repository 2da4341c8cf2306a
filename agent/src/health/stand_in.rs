//! Answers load balancers' health checks while the agent restarts, since the kernel goes on serving.
//!
//! The agent keeps its answers in a file, and holds a lock on that file. The stand-in is another process, which waits
//! for the lock. When it gets it, the agent has gone, so it opens the ports and gives those answers. It closes them when
//! the file is replaced or removed, or has grown old: a node that no longer follows the Services should get no traffic.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use clap::Args;
use serde::{Deserialize, Serialize};
use shunt_services::ServiceName;
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
    task::{spawn_blocking, yield_now},
    time::sleep,
};
use tracing::{info, warn};

use super::HealthPorts;
use crate::{
    config::parse,
    datapath::{Places, State},
};

const FILE: &str = "health.json";
const POLL: Duration = Duration::from_millis(100);
/// For the checks that are under way when the agent is back. New ones go to the agent.
const LAST_CHECKS: Duration = Duration::from_secs(1);

/// What the health ports say. A stand-in of one release reads the agent of another, so fields may only be added.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Answers {
    pub(super) healthz: Option<SocketAddr>,
    pub(super) node_eligible: bool,
    pub(super) node_port_addresses: BTreeSet<IpAddr>,
    pub(super) health_checks: HashMap<u16, BTreeMap<ServiceName, usize>>,
}

/// The agent's side.
pub struct AnswerFile {
    path: PathBuf,
    held: Option<(File, Answers)>,
}

impl AnswerFile {
    pub fn new(state: &State) -> Self {
        Self { path: state.run_dir.join(FILE), held: None }
    }

    /// Call it every second. `None` means that nobody should answer for this agent.
    pub fn keep(&mut self, answers: Option<Answers>) -> io::Result<()> {
        if let Some((file, _)) = self.held.as_ref().filter(|(_, held)| Some(held) == answers.as_ref()) {
            return file.set_modified(SystemTime::now());
        }
        let written = answers.map(|answers| Ok((self.write(&answers)?, answers))).transpose();
        if !matches!(written, Ok(Some(_))) {
            // Outdated answers would be worse than none.
            let _ = fs::remove_file(&self.path);
        }
        // The old file is unlocked only now that it has lost its name.
        self.held = None;
        written.map(|held| self.held = held)
    }

    fn write(&self, answers: &Answers) -> io::Result<File> {
        let draft = self.path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.lock()?;
        file.write_all(&serde_json::to_vec(answers)?)?;
        fs::rename(draft, &self.path)?;
        Ok(file)
    }
}

#[derive(Args, Debug)]
pub struct StandInArgs {
    /// How long after the agent has stopped to go on answering
    #[arg(long, value_name = "DURATION", value_parser = parse::period, default_value = "2m")]
    limit: Duration,
    /// Stand in for the agent that has this --service-proxy-name
    #[arg(long, value_name = "NAME", value_parser = parse::proxy_name)]
    service_proxy_name: Option<String>,
}

impl StandInArgs {
    pub fn run(&self, places: &Places) -> Result<()> {
        let path = State::new(places, self.service_proxy_name.as_deref()).run_dir.join(FILE);
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(async {
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            tokio::select! {
                result = stand_in(&path, self.limit) => result,
                _ = terminate.recv() => Ok(()),
                _ = interrupt.recv() => Ok(()),
            }
        });
        runtime.shutdown_background();
        result
    }
}

async fn stand_in(path: &Path, limit: Duration) -> Result<()> {
    info!("waiting for the agent to stop");
    loop {
        let owned = path.to_owned();
        let (text, left) = match spawn_blocking(move || read_when_unlocked(&owned)).await? {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                sleep(POLL).await;
                continue;
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let stopped = left.modified()?;
        let is_current =
            || fs::metadata(path).is_ok_and(|now| now.ino() == left.ino() && now.modified().ok() == Some(stopped));
        let is_fresh = || stopped.elapsed().unwrap_or_else(|ahead| ahead.duration()) < limit;
        match serde_json::from_slice(&text) {
            Ok(answers) if is_current() && is_fresh() => {
                let ports = HealthPorts::standing_in(answers, stopped)?;
                info!("the agent has stopped: answering health checks in its place");
                while is_current() && is_fresh() {
                    sleep(POLL).await;
                }
                let reason = if is_fresh() { "the agent is back, or removed" } else { "the agent has stayed away" };
                if is_fresh() && path.exists() {
                    sleep(LAST_CHECKS).await;
                }
                drop(ports);
                // The listeners close when their tasks next run.
                yield_now().await;
                info!("closed the health ports: {reason}");
            }
            Ok(_) => {}
            Err(error) => warn!("cannot read {}: {error}", path.display()),
        }
        while is_current() {
            sleep(POLL).await;
        }
    }
}

fn read_when_unlocked(path: &Path) -> io::Result<(Vec<u8>, Metadata)> {
    let (mut file, mut text) = (File::open(path)?, Vec::new());
    file.lock_shared()?;
    file.read_to_end(&mut text)?;
    Ok((text, file.metadata()?))
}
