//! The licences of every dependency: checked, and gathered for those who get a binary.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use anyhow::{Result, ensure};
use serde::Deserialize;
use spdx::{Expression, ParseMode};

use crate::{
    setup,
    shell::{self, Run},
};

/// Those that let shunt be passed on under MIT or Apache-2.0, with a notice at most.
const ALLOWED: &[&str] = &[
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "CC0-1.0",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "MIT-0",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

const NOTICES_HEADER: &str = "\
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

fn is_allowed(licence: &str) -> bool {
    let allowed = |term: &spdx::LicenseReq| term.license.id().is_some_and(|id| ALLOWED.contains(&id.name));
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| expression.evaluate(allowed))
}

impl Package {
    fn describe(&self) -> String {
        format!("{} {} ({})", self.name, self.version, self.license.as_deref().unwrap_or("no licence named"))
    }
}

pub fn check() -> Result<()> {
    let packages = dependencies()?;
    let refused = packages.iter().filter(|package| !package.license.as_deref().is_some_and(is_allowed));
    let refused: Vec<_> = refused.map(Package::describe).collect();
    ensure!(refused.is_empty(), "these licences are not allowed by xtask/src/licences.rs: {}", refused.join(", "));
    eprintln!("{} crates, all under allowed licences", packages.len());
    Ok(())
}

/// Each licence text once, after the names of the crates that carry it.
pub fn notices() -> Result<String> {
    let mut notices = NOTICES_HEADER.to_owned();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_needs_one_allowed_licence_and_a_combination_needs_all() {
        for licence in ["MIT", "MIT/Apache-2.0", "GPL-2.0-only OR MIT", "Apache-2.0 WITH LLVM-exception"] {
            assert!(is_allowed(licence), "{licence}");
        }
        for licence in ["GPL-3.0-only", "MIT AND AGPL-3.0-only", "see the website", ""] {
            assert!(!is_allowed(licence), "{licence}");
        }
    }
}
