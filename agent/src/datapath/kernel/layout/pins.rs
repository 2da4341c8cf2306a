//! Finds the maps that are serving, wherever they are, and pins them where the loader looks.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use aya::{maps::MapData, programs::loaded_programs};
use shunt_common::layout::{MAPS, MapSpec, Size};

use crate::datapath::kernel::{
    attach::{cgroup, tc::Tc},
    bpf::{OLD_ESTABLISHED, OLD_NEW, outer_pin},
    state::State,
};

/// Pins in `folder` each map that it lacks and that an `older` layout shares with it, or that the attached programs
/// use. The loader makes the rest.
pub fn restore(state: &State, folder: &Path, older: &[(u32, PathBuf)]) -> Result<()> {
    let mut in_use = InUse { state, ids: None };
    for spec in MAPS {
        let pin = |folder: &Path| {
            if spec.size == Size::Fixed { folder.join(spec.name) } else { outer_pin(folder, spec.name) }
        };
        let sharing: Vec<_> = older.iter().filter(|(version, _)| spec.since <= *version).collect();
        match sharing.iter().map(|(_, maps)| pin(maps)).find(|old| old.exists()) {
            _ if pin(folder).exists() => {}
            Some(old) => MapData::from_pin(old)?.pin(pin(folder))?,
            // The older programs may have another map of the name.
            None if sharing.is_empty() && !older.is_empty() => {}
            None => in_use.pin(spec.name, &pin(folder))?,
        }
        check(spec, &folder.join(spec.name))?;
    }
    if let Some((1, old)) = older.first() {
        for (_, name) in [OLD_ESTABLISHED, OLD_NEW].into_iter().filter(|(_, name)| !old.join(name).exists()) {
            in_use.pin(name.trim_end_matches("_slots"), &old.join(name))?;
        }
    }
    Ok(())
}

fn check(spec: &MapSpec, pin: &Path) -> Result<()> {
    if pin.exists() {
        let info = MapData::from_pin(pin)?.info()?;
        ensure!(
            (info.key_size(), info.value_size()) == (spec.key_size, spec.value_size),
            "{} is not the map that shunt pinned there: remove that file, or start afresh with `shunt cleanup`",
            pin.display()
        );
    }
    Ok(())
}

/// The maps of the attached programs, which keep them alive when a pin is lost.
struct InUse<'a> {
    state: &'a State,
    ids: Option<HashMap<String, u32>>,
}

impl InUse<'_> {
    fn pin(&mut self, name: &str, pin: &Path) -> Result<()> {
        let ids = match &self.ids {
            Some(ids) => ids,
            None => self.ids.insert(self.read()?),
        };
        if let Some(&id) = ids.get(name) {
            MapData::from_id(id)?.pin(pin)?;
            tracing::warn!("someone removed the pin of the map {name}; it is pinned again, with all that it held");
        }
        Ok(())
    }

    fn read(&self) -> Result<HashMap<String, u32>> {
        let on_devices = Tc::new(self.state)?.attached()?.into_iter().map(|(.., id)| id);
        let attached: BTreeSet<u32> = on_devices.chain(cgroup::program_ids(&self.state.links_dir())).collect();
        let mut ids = HashMap::new();
        if attached.is_empty() {
            return Ok(ids);
        }
        // Other people's programs come and go meanwhile.
        for program in loaded_programs().flatten().filter(|program| attached.contains(&program.id())) {
            for id in program.map_ids()?.unwrap_or_default() {
                ids.extend(MapData::from_id(id)?.info()?.name_as_str().map(|name| (name.to_owned(), id)));
            }
        }
        Ok(ids)
    }
}
