//! What to say about the configuration, once it has set up logging.

use tracing::{info, warn};

#[derive(Debug, Default)]
pub struct Notes {
    pub(super) unused: Vec<String>,
    pub(super) remarks: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl Notes {
    pub fn log(&self) {
        if !self.unused.is_empty() {
            info!("ignoring kube-proxy settings that do not apply: {}", self.unused.join(", "));
        }
        self.remarks.iter().for_each(|remark| info!("{remark}"));
        self.warnings.iter().for_each(|warning| warn!("{warning}"));
    }
}
