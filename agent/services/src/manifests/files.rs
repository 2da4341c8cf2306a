//! Which files a path stands for, and whether they changed.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::Error;

/// Differs whenever a file is written, or replaced by a rename or through a symbolic link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    inode: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Self { inode: (metadata.dev(), metadata.ino()), size: metadata.len(), changed }
    }
}

pub fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Read { path: path.to_owned(), cause }
}

/// The file itself whatever its name, or the manifests in the folder. A path that is gone holds none.
pub fn scan(root: &Path) -> Result<BTreeMap<PathBuf, Stamp>, Error> {
    let (mut files, mut folders) = (BTreeMap::new(), HashSet::new());
    let mut paths = vec![root.to_owned()];
    while let Some(path) = paths.pop() {
        let Some(metadata) = unless_gone(fs::metadata(&path)).map_err(unreadable(&path))? else { continue };
        let stamp = Stamp::of(&metadata);
        if metadata.is_file() && (path == root || is_manifest(&path)) {
            files.insert(path, stamp);
        } else if metadata.is_dir() && folders.insert(stamp.inode) {
            for entry in unless_gone(fs::read_dir(&path)).map_err(unreadable(&path))?.into_iter().flatten() {
                let entry = entry.map_err(unreadable(&path))?;
                // Editors' scratch files, and the `..data` folders behind a mounted ConfigMap.
                if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                    paths.push(entry.path());
                }
            }
        }
    }
    Ok(files)
}

fn is_manifest(path: &Path) -> bool {
    path.extension().is_some_and(|found| ["yaml", "yml", "json"].iter().any(|known| found.eq_ignore_ascii_case(known)))
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
