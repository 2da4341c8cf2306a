//! The owner of the pinned maps: prepares this release's layout from whatever is there.
//!
//! Nothing that is serving is deleted, and nothing is changed before the kernel has accepted the new programs.

mod migrate;
mod pins;
mod upgrade;

use std::fs;

use anyhow::{Context, Result};
use shunt_common::layout::VERSION;
pub use upgrade::Upgrade;

use super::{
    bpf::{Constants, Program, Programs},
    state::{State, remove_tree},
};

/// This release's maps, with programs that are verified and not yet attached.
pub struct Prepared {
    pub programs: Programs,
    pub upgrade: Upgrade,
}

/// The caller holds the lock. `needed` are the programs that will be attached at once.
pub fn prepare(state: &State, constants: Constants, needed: &[Program]) -> Result<Prepared> {
    state.find_known()?;
    let older = state.older_layouts();
    // An older release refuses to start once this layout's folder exists, so that appears only when all is ready.
    let draft = state.pins.join("draft");
    remove_tree(&draft)?;
    remove_tree(&state.pins.join(upgrade::RETIRED))?;
    let is_new = !state.maps_dir().exists();
    let folder = if is_new { draft.join("maps") } else { state.maps_dir() };
    fs::create_dir_all(&folder)?;

    let prepared = (|| {
        pins::restore(state, &folder, &older).context("cannot take over the pinned maps")?;
        let layout1 = older.first().filter(|(version, _)| *version == 1).map(|(_, maps)| maps.as_path());
        let programs = Programs::load(&folder, layout1, constants)?;
        programs.verify(needed)?;
        let upgrade = Upgrade::prepare(state, older, &programs)?;
        Ok(Prepared { programs, upgrade })
    })();
    if is_new && prepared.is_ok() {
        remove_tree(&state.layout_dir(VERSION))?;
        fs::rename(&draft, state.layout_dir(VERSION))?;
    }
    remove_tree(&draft)?;
    prepared
}
