//! The licences of every dependency, gathered for those who get a binary.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use anyhow::Result;
use serde::Deserialize;

use crate::{
    setup,
    shell::{self, Run},
};

const HEADER: &str = "\
This binary is linked with the GNU C Library (LGPL-2.1-or-later, https://www.gnu.org/software/libc/) and Rust's
standard library (MIT OR Apache-2.0). To use another copy of either, build shunt from its source.

These crates go into shunt, or help to build and test it:
";

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Package {
    name: String,
    version: String,
    license: Option<String>,
    /// None for shunt's own crates.
    source: Option<String>,
    manifest_path: PathBuf,
}

fn dependencies() -> Result<BTreeSet<Package>> {
    let mut packages = BTreeSet::new();
    for (manifest, platform) in [("Cargo.toml", &*setup::host_triple()?), ("ebpf/Cargo.toml", "bpfel-unknown-none")] {
        let mut cargo = shell::cargo();
        cargo.args(["metadata", "--locked", "--format-version=1", "--manifest-path", manifest]);
        let metadata: Metadata = serde_json::from_str(&cargo.args(["--filter-platform", platform]).read()?)?;
        packages.extend(metadata.packages.into_iter().filter(|package| package.source.is_some()));
    }
    Ok(packages)
}

impl Package {
    fn describe(&self) -> String {
        format!("{} {} ({})", self.name, self.version, self.license.as_deref().unwrap_or("no licence named"))
    }
}

/// Each licence text once, after the names of the crates that carry it.
pub fn gather() -> Result<String> {
    let mut notices = HEADER.to_owned();
    let mut texts = BTreeMap::<String, BTreeSet<String>>::new();
    for package in dependencies()? {
        notices += &format!("\n  {}", package.describe());
        for file in fs::read_dir(package.manifest_path.with_file_name(""))? {
            let file = file?;
            let name = file.file_name().to_string_lossy().to_uppercase();
            if ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
                && let Ok(text) = fs::read_to_string(file.path())
            {
                texts.entry(text.trim().to_owned()).or_default().insert(package.name.clone());
            }
        }
    }
    for (text, names) in texts {
        notices += &format!("\n\n===== {}\n\n{text}", Vec::from_iter(names).join(", "));
    }
    Ok(notices + "\n")
}
