//! What the agent writes to its run directory for the commands that look at it.

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    host::hazards,
    kernel::state::State,
    options::{Algorithm, ExternalPath, Forwarding, Mode},
    sizes::Sizes,
};

/// What the maps cannot say, as the agent last wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub version: String,
    pub node: String,
    pub mode: Mode,
    pub external_path: ExternalPath,
    pub forwarding: Forwarding,
    pub algorithm: Algorithm,
    /// Release 0.1.0 had none.
    #[serde(default)]
    pub failover: bool,
    pub cgroup_root: Option<PathBuf>,
    pub sizes: Sizes,
    /// Services that did not fit, each with the flag to raise.
    pub failed_services: BTreeMap<String, String>,
    #[serde(default)]
    pub host: hazards::Context,
}

impl State {
    pub fn read_report(&self) -> Option<Report> {
        serde_json::from_slice(&fs::read(self.run_dir.join("agent.json")).ok()?).ok()
    }

    pub fn write_report(&self, report: &Report) -> Result<()> {
        self.replace_file("agent.json", &serde_json::to_vec_pretty(report)?)
    }
}
