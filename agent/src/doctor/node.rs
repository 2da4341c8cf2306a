//! What the checks share.

use anyhow::Result;

use super::args::DoctorArgs;
use crate::{
    datapath::{Places, Report, State, host::hazards},
    inspect::{Agent, network::Network},
    node::{Facts, firewall::Ruleset},
};

pub struct Node<'a> {
    pub args: &'a DoctorArgs,
    pub places: &'a Places,
    pub state: State,
    /// `None` if no datapath is pinned; an error if it cannot be opened.
    pub installed: Option<Result<Agent>>,
    pub network: Network,
    pub kube_proxy: crate::kube_proxy::Answer,
    pub ruleset: Result<Ruleset>,
    pub facts: Result<Facts>,
}

impl Node<'_> {
    pub fn agent(&self) -> Option<&Agent> {
        self.installed.as_ref()?.as_ref().ok()
    }

    pub fn report(&self) -> Option<&Report> {
        self.agent()?.report.as_ref()
    }

    pub fn context(&self) -> hazards::Context {
        self.report().map(|report| report.host.clone()).unwrap_or_default()
    }

    pub fn facts(&self) -> Result<&Facts> {
        self.facts.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))
    }

    pub fn ruleset(&self) -> Result<&Ruleset> {
        self.ruleset.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))
    }
}
