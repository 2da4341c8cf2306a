//! Where one agent's state lives, and who may touch it.
//!
//! ```text
//! <bpf-root>/shunt/<scope>/v3/maps/   the maps of layout 3
//! <bpf-root>/shunt/<scope>/links/     attachments, which outlive a change of layout
//! <run-dir>/<scope>/                  the lock, the agent's report, the API socket
//! ```

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use shunt_common::{
    layout::VERSION,
    node::{Config, ConfigFlags},
};

use super::{bpf::Map, maps::Maps};
use crate::datapath::options::{Places, scope};

#[derive(Clone, Debug)]
pub struct State {
    pub scope: String,
    pub pins: PathBuf,
    pub run_dir: PathBuf,
}

/// Which layout is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    Current,
    /// Perhaps with an upgrade from it that was cut short.
    Older(u32),
    Newer(u32),
}

/// Held by the one process that may change the state.
pub struct Lock(#[expect(dead_code, reason = "closing the files unlocks them")] [File; 2]);

impl State {
    pub fn new(places: &Places, proxy_name: Option<&str>) -> Self {
        Self::of_scope(places, scope(proxy_name))
    }

    fn of_scope(places: &Places, scope: String) -> Self {
        Self { pins: places.bpf_root.join("shunt").join(&scope), run_dir: places.run_dir.join(&scope), scope }
    }

    /// Every agent that has left anything in these places.
    pub fn all(places: &Places) -> Result<Vec<Self>> {
        let mut scopes = BTreeSet::from_iter(names_in(&places.bpf_root.join("shunt"))?);
        scopes.extend(
            names_in(&places.run_dir)?.into_iter().filter(|name| places.run_dir.join(name).join("lock").exists()),
        );
        scopes.retain(|name| *name == scope(None) || name.starts_with("proxy-"));
        Ok(scopes.into_iter().map(|scope| Self::of_scope(places, scope)).collect())
    }

    pub fn proxy_name(&self) -> Option<String> {
        self.scope.strip_prefix("proxy-").map(|name| name.replace('+', "."))
    }

    pub fn maps_dir(&self) -> PathBuf {
        self.layout_dir(VERSION).join("maps")
    }

    pub fn layout_dir(&self, version: u32) -> PathBuf {
        self.pins.join(format!("v{version}"))
    }

    pub fn links_dir(&self) -> PathBuf {
        self.pins.join("links")
    }

    /// The versions and map folders of the earlier layouts that are pinned, oldest first. An upgrade that was cut short
    /// leaves two.
    pub fn older_layouts(&self) -> Vec<(u32, PathBuf)> {
        let layouts = (1..VERSION).map(|version| (version, self.layout_dir(version).join("maps")));
        layouts.filter(|(_, maps)| maps.exists()).collect()
    }

    pub fn find(&self) -> Result<Found> {
        let versions = names_in(&self.pins)?.into_iter().filter_map(|name| name.strip_prefix('v')?.parse().ok());
        Ok(match (versions.max(), self.older_layouts().first()) {
            (Some(newest), _) if newest > VERSION => Found::Newer(newest),
            (_, Some(&(oldest, _))) => Found::Older(oldest),
            _ if self.maps_dir().exists() => Found::Current,
            _ => Found::Nothing,
        })
    }

    /// Any layout that this release can take over.
    pub fn find_known(&self) -> Result<Found> {
        match self.find()? {
            Found::Newer(newest) => bail!(
                "{} has layout version {newest}, from a newer shunt; this one knows up to {VERSION} and has changed \
                 nothing. Run the newer release, or `shunt cleanup` to start afresh",
                self.pins.display()
            ),
            found => Ok(found),
        }
    }

    pub fn open_maps(&self) -> Result<Maps> {
        let (found, pins) = (self.find_known()?, self.pins.display());
        ensure!(found != Found::Nothing, "shunt is not on this node: nothing is pinned in {pins}");
        if let Found::Older(version) = found {
            bail!(
                "{pins} has layout version {version}, from an older shunt: use that release's commands, or start this \
                 release's agent, which upgrades it"
            );
        }
        Maps::open(&self.maps_dir())
    }

    /// A datapath is pinned, in whichever layout, that has had a complete sync.
    pub fn is_serving(&self) -> bool {
        let is_programmed = |version| {
            let config =
                Map::<u32, Config>::open(&self.layout_dir(version).join("maps/config")).ok()?.get(&0).ok()??;
            Some(config.flags.contains(ConfigFlags::PROGRAMMED))
        };
        (1..=VERSION).any(|version| is_programmed(version) == Some(true))
    }

    /// Locks both folders, since either may be shared when the other is not.
    pub fn lock(&self) -> Result<Lock> {
        for folder in [&self.pins, &self.run_dir] {
            let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
            made.with_context(|| format!("cannot make {}", folder.display()))?;
        }
        Ok(Lock([self.wait_for(File::open(&self.pins)?)?, self.wait_for(File::create(self.run_dir.join("lock"))?)?]))
    }

    /// Waits a moment, as an agent that was just killed may still be closing its files.
    fn wait_for(&self, file: File) -> Result<File> {
        for _ in 0..50 {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(20)),
                Err(TryLockError::Error(error)) => return Err(error).context("cannot take the lock"),
            }
        }
        bail!("another shunt agent is already running on {}: stop it first", self.pins.display())
    }

    pub fn is_agent_running(&self) -> bool {
        File::open(&self.pins).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Writes a file in the run directory, so that a reader finds all of the old one or all of the new.
    pub fn replace_file(&self, name: &str, contents: &[u8]) -> Result<()> {
        let draft = self.run_dir.join(format!("{name}.new"));
        fs::write(&draft, contents)?;
        Ok(fs::rename(draft, self.run_dir.join(name))?)
    }
}

/// The names in a folder; none if it does not exist.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    match fs::read_dir(folder) {
        Ok(entries) => Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", folder.display())),
    }
}

/// Removes a folder, if it exists.
pub fn remove_tree(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", folder.display())),
    }
}
