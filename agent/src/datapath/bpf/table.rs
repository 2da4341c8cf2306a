//! A map that programs reach through a slot of an outer map, so that it can be resized under them.
//!
//! The slot is the truth, and the map's own pin only follows it. So a crash at any point leaves nothing to guess.

use std::{
    collections::HashMap,
    fs,
    hash::Hash,
    io,
    ops::Deref,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::MapData;
use bytemuck::{Pod, bytes_of};
use shunt_common::layout::{MapSpec, Size};

use super::{
    map::Map,
    sys::{self, raw},
};

const PRESENT: u32 = 0;
/// While a map that the programs write is being replaced, they look here too.
const PREVIOUS: u32 = 1;

#[derive(Debug)]
pub struct Table<K, V> {
    map: Map<K, V>,
    pin: PathBuf,
    outer: Map<u32, u32>,
}

impl<K, V> Deref for Table<K, V> {
    type Target = Map<K, V>;

    fn deref(&self) -> &Map<K, V> {
        &self.map
    }
}

/// Where the outer map with this name in the bytecode is pinned.
pub fn outer_pin(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}_slots"))
}

/// Replaces whatever is at `pin`, with no moment at which nothing is.
fn repin(map: &MapData, pin: &Path) -> Result<()> {
    if MapData::from_pin(pin).and_then(|pinned| pinned.info()).ok().map(|info| info.id()) == Some(map.info()?.id()) {
        return Ok(());
    }
    let mut next = pin.to_owned().into_os_string();
    next.push("_next");
    let _ = fs::remove_file(&next);
    map.pin(&next)?;
    Ok(fs::rename(next, pin)?)
}

/// Makes sure that the outer map's slot has a map, and that this is the one that is pinned.
pub fn repair_slot(folder: &Path, spec: &MapSpec, create: impl FnOnce(u32) -> Result<MapData>) -> Result<()> {
    let (Size::Resizable(capacity) | Size::ResizableLru(capacity)) = spec.size else { return Ok(()) };
    let (outer, pin) = (Map::<u32, u32>::open(&outer_pin(folder, spec.name))?, folder.join(spec.name));
    let map = match outer.get(&PRESENT)? {
        Some(id) => MapData::from_id(id)?,
        None => {
            let map = if pin.exists() { MapData::from_pin(&pin)? } else { create(capacity)? };
            outer.put(&PRESENT, &raw(map.fd().as_fd()))?;
            map
        }
    };
    repin(&map, &pin)
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let pin = folder.join(name);
        Ok(Self { map: Map::open(&pin)?, pin, outer: Map::open(&outer_pin(folder, name))? })
    }

    pub fn capacity(&self) -> u32 {
        self.info().max_entries()
    }

    fn sibling(&self, capacity: u32) -> Result<Map<K, V>> {
        let create = || Map::new(MapData::from_fd(sys::create_like(self.as_fd(), capacity)?)?);
        create().with_context(|| format!("cannot make room for {capacity} entries in {}", self.pin.display()))
    }

    /// Gives the programs `next`, and returns the old map once they have all left it.
    fn swap(&mut self, next: Map<K, V>) -> Result<Map<K, V>> {
        self.outer.put(&PRESENT, &raw(next.as_fd()))?;
        let old = std::mem::replace(&mut self.map, next);
        self.repair_pin().map(|()| old)
    }

    /// Follows a resize that failed after the programs had their new map. Everyone else opens the pin.
    pub fn repair_pin(&self) -> Result<()> {
        let map = MapData::from_fd(self.as_fd().try_clone_to_owned()?)?;
        repin(&map, &self.pin).with_context(|| format!("cannot pin {}", self.pin.display()))
    }

    /// Returns once every program that is running now has ended, which the kernel waits for when a slot is written.
    pub fn wait_for_programs(&self) -> Result<()> {
        let id = self.outer.get(&PRESENT)?.context("the slot is empty")?;
        Ok(self.outer.put(&PRESENT, &raw(MapData::from_id(id)?.fd().as_fd()))?)
    }

    /// For a map that only the agent writes.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        let next = self.sibling(capacity)?;
        self.scan_batches(|keys, values| next.put_all(keys, values))?;
        self.swap(next).map(drop)
    }

    /// For a map that the programs write, and whose entries they can do without for a moment.
    pub fn resize_cache(&mut self, capacity: u32) -> Result<()> {
        let next = self.sibling(capacity)?;
        copy_missing(self, &next)?;
        let old = self.swap(next)?;
        Ok(copy_missing(&old, self)?)
    }

    /// For a map in whose second slot the programs also look. No entry is absent at any moment.
    pub fn resize_in_use(&mut self, capacity: u32) -> Result<()> {
        let next = self.sibling(capacity)?;
        self.outer.put(&PREVIOUS, &raw(self.as_fd()))?;
        self.swap(next)?;
        self.finish_resize()
    }

    /// Empties the second slot into the first, if [`Self::resize_in_use`] has filled it.
    pub fn finish_resize(&self) -> Result<()> {
        let Some(id) = self.outer.get(&PREVIOUS)? else { return Ok(()) };
        if id != self.info().id() {
            copy_missing(&Map::new(MapData::from_id(id)?)?, self)?;
        }
        Ok(self.outer.delete(&PREVIOUS).map(drop)?)
    }

    /// Writes the entries in order, growing the map as needed: its buckets cost memory even while they are empty.
    pub fn put_all(&mut self, keys: &[K], values: &[V]) -> Result<()> {
        loop {
            match self.map.put_all(keys, values) {
                Err(error) if error.raw_os_error() == Some(libc::E2BIG) => self.resize(grown(self.capacity()))?,
                result => return result.with_context(|| format!("cannot write to {}", self.pin.display())),
            }
        }
    }

    /// Makes the map hold exactly `wanted`. Returns how many entries that changed.
    pub fn set_all(&mut self, mut wanted: HashMap<K, V>) -> Result<usize>
    where
        K: Eq + Hash,
    {
        self.repair_pin()?;
        let mut unwanted = Vec::new();
        self.scan(|key, value| match wanted.get(key) {
            Some(same) if bytes_of(same) == bytes_of(value) => drop(wanted.remove(key)),
            Some(_) => {}
            None => unwanted.push(*key),
        })?;
        let (keys, values): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        self.put_all(&keys, &values)?;
        self.delete_all(&unwanted)?;
        Ok(keys.len() + unwanted.len())
    }
}

/// Each swap waits for the programs to leave the old map, so small maps grow in big steps.
fn grown(capacity: u32) -> u32 {
    capacity.saturating_mul(if capacity < 1 << 16 { 16 } else { 4 })
}

/// The programs go on changing and deleting an entry in `from` until its copy exists, so each is read again afterwards.
fn copy_missing<K: Pod, V: Pod>(from: &Map<K, V>, to: &Map<K, V>) -> io::Result<()> {
    let copy = |key: &K| {
        let Some(value) = from.get(key)? else { return Ok(()) };
        if !to.put_new(key, &value)? {
            return Ok(());
        }
        match from.get(key)? {
            None => to.delete(key).map(drop),
            Some(later) if bytes_of(&later) != bytes_of(&value) => to.put(key, &later),
            Some(_) => Ok(()),
        }
    };
    from.scan_batches(|keys, _| keys.iter().try_for_each(copy))
}
