//! The upgrade from an earlier layout, under traffic.
//!
//! The layouts share the Service maps, and since layout 2 conntrack too. So old and new programs can serve side by side
//! while each hook's is replaced in place, and the flows that the old ones opened go on. Layout 1's flows must be
//! [moved](super::migrate) first. Affinity is copied before the new programs serve, and again for the clients that the
//! old ones saw meanwhile.
//!
//! The old folders go last. While one is there, the next agent takes every step again.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use super::migrate::Migration;
use crate::datapath::kernel::{
    affinity,
    bpf::{Map, Programs, outer_pin},
    maps::Maps,
    state::{State, remove_tree},
};

/// An old layout's folder has this name while it is being removed, so that half of it is never found.
pub const RETIRED: &str = "retired";

/// It does nothing unless an earlier layout is pinned.
pub struct Upgrade {
    state: State,
    older: Vec<(u32, PathBuf)>,
    migration: Option<Migration>,
}

impl Upgrade {
    /// Has the kernel verify all that the upgrade needs, and changes nothing.
    pub(super) fn prepare(state: &State, older: Vec<(u32, PathBuf)>, programs: &Programs) -> Result<Self> {
        let layout1 = older.first().filter(|(version, _)| *version == 1);
        let migration = layout1.map(|(_, maps)| Migration::prepare(state, maps.clone(), programs)).transpose()?;
        Ok(Self { state: state.clone(), older, migration })
    }

    /// How many flows of each quota it may bring into conntrack.
    pub fn flows(&self) -> Result<[u32; 2]> {
        self.migration.as_ref().map_or(Ok([0; 2]), Migration::flows)
    }

    /// The new programs may be serving when this returns, so all that they need must be in place.
    pub fn before_attach(&self, maps: &Maps, programs: &Programs) -> Result<()> {
        let Some((version, _)) = self.older.first() else { return Ok(()) };
        tracing::info!("upgrading from layout {version}: copying session affinity");
        self.copy_affinity(maps)?;
        match &self.migration {
            Some(migration) => migration.run(maps, programs)?,
            None => tracing::info!("upgrading from layout {version}: attaching the new programs"),
        }
        Ok(())
    }

    /// Every hook has its new program.
    pub fn finish(self, maps: &Maps) -> Result<()> {
        let Some((version, _)) = self.older.first() else { return Ok(()) };
        tracing::info!("upgrading from layout {version}: removing the old maps");
        maps.flows.conntrack.wait_for_programs()?;
        self.copy_affinity(maps)?;
        let retired = self.state.pins.join(RETIRED);
        self.older.iter().try_for_each(|&(version, _)| {
            fs::rename(self.state.layout_dir(version), &retired)?;
            remove_tree(&retired)
        })
    }

    /// Layouts 1 and 2 share one map.
    fn copy_affinity(&self, maps: &Maps) -> Result<()> {
        let pin = self.older.iter().map(|(_, folder)| outer_pin(folder, "affinity")).find(|pin| pin.exists());
        let Some(old) = pin.map(|pin| Map::open(&pin)?.inner(0)).transpose()?.flatten() else { return Ok(()) };
        affinity::merge(&old, &maps.flows.affinity).context("cannot copy session affinity")
    }
}
