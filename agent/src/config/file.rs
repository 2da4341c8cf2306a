//! Reads a KubeProxyConfiguration as a flat list of fields, such as `conntrack.maxPerCore`.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::{ExternalMessageSource, budget::BudgetBreach, granit_parser::ErrorKind};

use super::notes::Notes;

pub const KIND: &str = "KubeProxyConfiguration";
pub const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";

/// Far above any real file; it stops a mistaken path such as /dev/zero.
const LARGEST_FILE: u64 = 4 << 20;
/// Of a field with the sections that lead to it. Every field of a section repeats those, so long ones would multiply.
const LONGEST_NAME: usize = 200;
const MOST_VALUES: usize = 100_000;
const DEEPEST: usize = 64;

/// Fields, and whole sections, that kube-proxy has or had. Those that nothing takes do not apply to shunt.
const KNOWN: &[&str] = &[
    "clientConnection.acceptContentTypes",
    "clientConnection.burst",
    "clientConnection.contentType",
    "clientConnection.qps",
    "configSyncPeriod",
    "enableProfiling",
    "featureGates",
    "iptables.localhostNodePorts",
    "iptables.masqueradeAll",
    "iptables.masqueradeBit",
    "iptables.minSyncPeriod",
    "iptables.syncPeriod",
    "ipvs",
    "logging",
    "nftables.masqueradeAll",
    "nftables.masqueradeBit",
    "nftables.minSyncPeriod",
    "nftables.syncPeriod",
    "portRange",
    "resourceContainer",
    "showHiddenMetricsForVersion",
    "udpIdleTimeout",
    "windowsRunAsService",
    "winkernel",
];

pub struct File {
    path: PathBuf,
    /// What has not been taken yet. Null and "" mean the default, so they are left out.
    fields: BTreeMap<String, Value>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            fs::File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= LARGEST_FILE, "it is larger than the limit of {} MiB", LARGEST_FILE >> 20);
            // A byte-order mark overrides UTF-8.
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            let mut fields = BTreeMap::new();
            flatten(String::new(), configuration(documents(&text)?)?, &mut fields).map(|()| fields)
        };
        let mut fields = read().with_context(|| format!("cannot read the configuration {}", path.display()))?;
        fields.retain(|name, _| !["apiVersion", "kind", "metadata"].iter().any(|header| is_within(name, header)));
        Ok(Self { path: path.to_owned(), fields })
    }

    /// Takes `field` out of the file, and gives it to `flag` unless the command line has set that.
    pub fn fill<T>(&mut self, flag: &mut Option<T>, field: &str, parse: impl Fn(&str) -> Result<T>) -> Result<()> {
        let invalid = |value: &Value| format!("{}: invalid value {value} for {field}", self.path.display());
        if let Some((name, value)) = self.fields.iter().find(|(name, _)| *name != field && is_within(name, field)) {
            bail!("{}: {field} takes a value, not a section ({name}: {value})", self.path.display());
        }
        if let Some(value) = self.fields.remove(field).filter(|_| flag.is_none()) {
            *flag = Some(parse(&as_flag_value(&value)).with_context(|| invalid(&value))?);
        }
        Ok(())
    }

    /// The same for a flag that may be repeated.
    pub fn fill_list(&mut self, flag: &mut Vec<String>, field: &str) -> Result<()> {
        let mut list = None;
        self.fill(&mut list, field, super::parse::string)?;
        if flag.is_empty() {
            flag.extend(list);
        }
        Ok(())
    }

    /// Reports the fields that nothing took.
    pub fn finish(self, notes: &mut Notes) {
        let mut unknown = Vec::new();
        for (name, value) in self.fields {
            if !KNOWN.iter().any(|known| is_within(&name, known)) {
                unknown.push(name);
            } else if is_within(&name, "featureGates") || !["false", "0", "0s"].contains(&&*as_flag_value(&value)) {
                notes.unused.push(name);
            }
        }
        if !unknown.is_empty() {
            notes.warnings.push(format!("{}: ignoring unknown fields: {}", self.path.display(), unknown.join(", ")));
        }
    }
}

fn is_within(name: &str, section: &str) -> bool {
    name.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// JSON is YAML too. The limits are for all documents together, with their aliases expanded.
fn documents(text: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST,
            max_nodes: MOST_VALUES,
            max_total_scalar_bytes: LARGEST_FILE as usize,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| match exceeded_limit(&error) {
        Some(limit) => anyhow!("it goes beyond the limit of {limit}"),
        None => error.into(),
    })
}

fn exceeded_limit(error: &serde_saphyr::Error) -> Option<String> {
    let too_deep = format!("{DEEPEST} levels of nesting");
    if let serde_saphyr::Error::ExternalMessage { source, .. } = error
        && let ExternalMessageSource::Parser(error) = &**source
    {
        return matches!(error.kind(), ErrorKind::RecursionLimitExceeded).then_some(too_deep);
    }
    match error.budget_breach()? {
        BudgetBreach::Depth { .. } => Some(too_deep),
        BudgetBreach::Nodes { .. } => Some(format!("{MOST_VALUES} keys and values, with its aliases expanded")),
        BudgetBreach::ScalarBytes { .. } => Some(format!("{} MiB, with its aliases expanded", LARGEST_FILE >> 20)),
        _ => None,
    }
}

/// Finds the configuration among kubeadm's other documents, or inside the ConfigMap that holds it.
fn configuration(mut found: Vec<Value>) -> Result<Value> {
    let config_maps = found.iter().filter(|document| document["kind"] == "ConfigMap");
    let texts = config_maps.filter_map(|map| map["data"].as_object()).flat_map(|data| data.values());
    let embedded = texts.filter_map(Value::as_str).filter(|text| text.contains(KIND));
    let embedded = documents(&embedded.collect::<Vec<_>>().join("\n---\n"));
    found.extend(embedded.context("in the ConfigMap's data")?);

    let (mut ours, others): (Vec<_>, Vec<_>) = found.into_iter().partition(|document| document["kind"] == KIND);
    let Some(document) = ours.pop() else {
        let kinds: Vec<_> = others.iter().filter_map(|document| document["kind"].as_str()).collect();
        ensure!(kinds.is_empty(), "it holds no {KIND}, only {}", kinds.join(", "));
        bail!("it has no `kind: {KIND}`");
    };
    ensure!(ours.is_empty(), "it holds more than one {KIND}");
    let version = &document["apiVersion"];
    ensure!(version.is_null() || version == API_VERSION, "its apiVersion is {version}, and shunt reads {API_VERSION}");
    Ok(document)
}

fn flatten(name: String, value: Value, fields: &mut BTreeMap<String, Value>) -> Result<()> {
    ensure!(
        name.len() <= LONGEST_NAME,
        "the field {name:.40}... is longer than the limit of {LONGEST_NAME} characters"
    );
    match value {
        Value::Object(section) => {
            for (key, value) in section {
                flatten(if name.is_empty() { key } else { format!("{name}.{key}") }, value, fields)?;
            }
        }
        value if as_flag_value(&value).is_empty() => {}
        value => drop(fields.insert(name, value)),
    }
    Ok(())
}

/// The value as it would be written on the command line, so that both share their parsers.
fn as_flag_value(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        Value::Array(items) => items.iter().map(as_flag_value).collect::<Vec<_>>().join(","),
        Value::Number(number) => number.as_f64().map_or_else(|| number.to_string(), |number| number.to_string()),
        other => other.to_string(),
    }
}
