//! The owner of the pinned maps: prepares this release's layout from whatever is there.
//!
//! Nothing that is serving is deleted, and nothing is changed before the kernel has accepted the new programs.

mod migrate;
mod pins;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
pub use migrate::Migration;
use shunt_common::layout::VERSION;

use super::{
    bpf::{Constants, Program, Programs},
    state::{Found, State, remove_tree},
};

/// This release's maps, with programs that are verified and not yet attached.
pub struct Prepared {
    pub programs: Programs,
    /// Layout 1's programs are attached, and must be replaced by this and no other way.
    pub migration: Option<Migration>,
}

/// The caller holds the lock. `needed` are the programs that will be attached at once.
pub fn prepare(state: &State, constants: Constants, needed: &[Program]) -> Result<Prepared> {
    let found = state.find_known()?;
    let old: Option<PathBuf> = (found == Found::Older).then(|| state.layout_dir(1).join("maps"));
    // An older release refuses to start once this layout's folder exists, so that appears only when all is ready.
    let draft = state.pins.join("draft");
    remove_tree(&draft)?;
    remove_tree(&state.pins.join(migrate::RETIRED))?;
    let is_new = !state.maps_dir().exists();
    let folder = if is_new { draft.join("maps") } else { state.maps_dir() };
    fs::create_dir_all(&folder)?;

    let prepared = (|| {
        pins::restore(state, &folder, old.as_deref()).context("cannot take over the pinned maps")?;
        let programs = Programs::load(&folder, old.as_deref(), constants)?;
        programs.verify(needed)?;
        let migration = old.map(|old| Migration::prepare(state, old, &programs)).transpose()?;
        Ok(Prepared { programs, migration })
    })();
    if is_new && prepared.is_ok() {
        remove_tree(&state.layout_dir(VERSION))?;
        fs::rename(&draft, state.layout_dir(VERSION))?;
    }
    remove_tree(&draft)?;
    prepared
}
