//! Keeps the agent's report up to date, for the commands that look at a running or a dead agent.

use std::collections::BTreeMap;

use crate::datapath::{host::hazards, kernel::state::State, load::Loaded, options::Options, report::Report};

pub struct Reporter {
    state: State,
    report: Report,
    /// Nothing is written before the first sync.
    is_written: bool,
}

impl Reporter {
    pub fn new(state: State, options: &Options, loaded: &Loaded) -> Self {
        let &Options { mode, external_path, forwarding, algorithm, failover, .. } = options;
        let report = Report {
            version: env!("CARGO_PKG_VERSION").into(),
            node: String::new(),
            mode,
            external_path,
            forwarding,
            algorithm,
            failover,
            cgroup_root: loaded.cgroup_root.clone(),
            sizes: loaded.sizes,
            failed_services: BTreeMap::new(),
            host: loaded.host.assessments().borrow().context.clone(),
        };
        Self { state, report, is_written: false }
    }

    pub fn has_failed(&self, service: &str) -> bool {
        self.report.failed_services.contains_key(service)
    }

    pub fn synced(&mut self, node: &str, failed_services: BTreeMap<String, String>) {
        if !self.is_written || self.report.failed_services != failed_services {
            (self.report.node, self.report.failed_services, self.is_written) = (node.into(), failed_services, true);
            self.write();
        }
    }

    pub fn set_host(&mut self, host: &hazards::Context) {
        if self.report.host != *host {
            self.report.host = host.clone();
            self.write();
        }
    }

    pub fn forget_cgroup_root(&mut self) {
        self.report.cgroup_root = None;
        self.write();
    }

    fn write(&self) {
        if self.is_written
            && let Err(error) = self.state.write_report(&self.report)
        {
            tracing::warn!("cannot write to {}: {error:#}", self.state.run_dir.display());
        }
    }
}
