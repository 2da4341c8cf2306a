//! What a check says.

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Ok,
    /// There is nothing to check yet.
    Skipped,
    Warning,
    Failure,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub message: String,
    #[serde(rename = "mend")]
    pub remedy: Option<String>,
}

impl Finding {
    pub fn new(level: Level, message: impl Into<String>, remedy: Option<String>) -> Self {
        Self { check: "", level, message: message.into(), remedy }
    }

    pub fn ok(message: impl Into<String>) -> Self {
        Self::new(Level::Ok, message, None)
    }

    pub fn skipped(message: impl Into<String>) -> Self {
        Self::new(Level::Skipped, message, None)
    }

    pub fn warning(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(Level::Warning, message, Some(remedy.into()))
    }

    pub fn failure(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(Level::Failure, message, Some(remedy.into()))
    }
}

/// What one check found; never nothing.
pub type Findings = Result<Vec<Finding>>;

pub fn or_else_ok(mut findings: Vec<Finding>, message: impl Into<String>) -> Findings {
    if findings.is_empty() {
        findings.push(Finding::ok(message));
    }
    Ok(findings)
}
