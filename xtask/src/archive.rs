//! Tar archives whose bytes depend only on their contents.

use std::io::{Read, Write};

use anyhow::{Result, bail};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

/// Everything in it belongs to root and dates from the same moment.
pub struct Tar(tar::Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub fn folder(&mut self, path: &str) -> Result<()> {
        Ok(self.0.append_data(&mut header(EntryType::Directory, 0o755, 0), path, &[][..])?)
    }

    pub fn file(&mut self, path: &str, content: &[u8]) -> Result<()> {
        Ok(self.0.append_data(&mut header(EntryType::Regular, 0o644, content.len()), path, content)?)
    }

    pub fn program(&mut self, path: &str, content: &[u8]) -> Result<()> {
        Ok(self.0.append_data(&mut header(EntryType::Regular, 0o755, content.len()), path, content)?)
    }

    pub fn symlink(&mut self, path: &str, target: &str) -> Result<()> {
        Ok(self.0.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.into_inner()?)
    }
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    // Some tools take a time of zero for a missing file.
    header.set_mtime(1_000_000_000);
    header
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

/// The content of the file with this name, in whichever folder of a .tar.gz.
pub fn extract(tar_gz: &[u8], name: &str) -> Result<Vec<u8>> {
    for entry in tar::Archive::new(GzDecoder::new(tar_gz)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(name) {
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            return Ok(content);
        }
    }
    bail!("the archive has no {name}")
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extract_finds_a_file_by_its_whole_name() {
        let mut tar = Tar::new();
        tar.folder("etcd").unwrap();
        tar.file("etcd/not-etcd", b"wrong").unwrap();
        tar.program("etcd/etcd", b"right").unwrap();
        let archive = gzip(&tar.finish().unwrap()).unwrap();
        assert_eq!(extract(&archive, "etcd").unwrap(), b"right");
        assert!(extract(&archive, "helm").is_err());
    }
}
