//! Files from a project's own releases, checked against the SHA-256 that it publishes beside them.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use super::apt;
use crate::{
    archive,
    shell::{self, Run},
};

/// Leaves nothing at `to` unless the checksum matches.
pub fn verified(url: &str, checksums_url: &str, to: &Path) -> Result<()> {
    apt::ensure([("curl", "curl")])?;
    shell::step(format!("Downloading {url}"));
    let curl = || {
        let mut curl = shell::command("curl");
        curl.args(["--fail", "--silent", "--show-error", "--location", "--retry", "2", "--connect-timeout", "20"]);
        curl
    };
    let checksums = curl().arg(checksums_url).read()?;
    let name = url.rsplit('/').next().unwrap_or(url);
    let expected = checksum_of(name, &checksums).with_context(|| format!("{checksums_url} does not list {name}"))?;

    let partial = to.with_added_extension("part");
    curl().arg("--output").arg(&partial).arg(url).run()?;
    let actual = archive::sha256(&fs::read(&partial)?);
    if actual == expected {
        fs::rename(&partial, to)?;
    } else {
        fs::remove_file(&partial)?;
    }
    ensure!(actual == expected, "{url} has the SHA-256 {actual}, but {expected} was published");
    Ok(())
}

/// Reads `sha256sum`'s format, or a bare checksum.
fn checksum_of<'a>(name: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next()?;
        words.next().is_none_or(|listed| listed.trim_start_matches('*') == name).then_some(checksum)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_matching_file_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let url = |name| format!("file://{}", dir.path().join(name).display());
        let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        fs::write(dir.path().join("SUMS"), format!("0000  other\n{abc}  tool\n")).unwrap();
        let kept = dir.path().join("kept");

        fs::write(dir.path().join("tool"), "tampered").unwrap();
        let error = verified(&url("tool"), &url("SUMS"), &kept).unwrap_err();
        assert!(error.to_string().contains(abc) && !kept.exists(), "{error}");

        fs::write(dir.path().join("tool"), "abc").unwrap();
        verified(&url("tool"), &url("SUMS"), &kept).unwrap();
        assert_eq!(fs::read_to_string(kept).unwrap(), "abc");
    }
}
