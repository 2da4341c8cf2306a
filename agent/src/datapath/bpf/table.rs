//! A map that programs reach through a slot of an outer map, so that it can be resized under them.
//!
//! A replacement is pinned as `<name>_next`, put in the slot, and only then renamed, so a crash at any point leaves
//! enough for [`Table::recover`].

use std::{
    collections::HashMap,
    fs,
    hash::Hash,
    io,
    ops::Deref,
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bytemuck::{Pod, bytes_of};

use super::{
    Map,
    sys::{self, MapInfo},
};

#[derive(Debug)]
pub struct Table<K, V> {
    map: Map<K, V>,
    pin: PathBuf,
    outer: Map<u32, u32>,
    slot: u32,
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

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn open(folder: &Path, name: &str, outer: &str, slot: u32) -> Result<Self> {
        let pin = folder.join(name);
        Ok(Self { map: Map::open(&pin)?, pin, outer: Map::open(&outer_pin(folder, outer))?, slot })
    }

    pub fn capacity(&self) -> u32 {
        self.shape().max_entries
    }

    fn next_pin(&self) -> PathBuf {
        let mut path = self.pin.clone().into_os_string();
        path.push("_next");
        path.into()
    }

    /// An empty map like this one, but for its size.
    pub fn sibling(&self, capacity: u32) -> Result<Map<K, V>> {
        let shape = MapInfo { max_entries: capacity, ..*self.shape() };
        let btf = (shape.btf_id != 0).then(|| sys::open_btf(shape.btf_id)).transpose()?;
        let fd = sys::create_map(&shape, btf.as_ref().map(AsFd::as_fd), None);
        Map::new(fd.with_context(|| format!("cannot make {} with {capacity} entries", self.pin.display()))?)
    }

    /// Puts the present map in another slot of the outer map too, or clears that slot.
    pub fn show_in_slot(&self, slot: u32, shown: bool) -> io::Result<()> {
        if shown { self.outer.put(&slot, &raw(&self.map)) } else { self.outer.delete(&slot).map(drop) }
    }

    pub fn is_slot_filled(&self, slot: u32) -> io::Result<bool> {
        Ok(self.outer.get(&slot)?.is_some())
    }

    /// Gives the programs `next`, and returns the old map once they have all left it. Follow with [`Self::commit`].
    pub fn swap(&mut self, next: Map<K, V>) -> io::Result<Map<K, V>> {
        let _ = fs::remove_file(self.next_pin());
        sys::pin(next.as_fd(), &self.next_pin())?;
        self.outer.put(&self.slot, &raw(&next))?;
        Ok(std::mem::replace(&mut self.map, next))
    }

    pub fn commit(&self) -> io::Result<()> {
        fs::rename(self.next_pin(), &self.pin)
    }

    /// Goes by what the programs are using. If a swap was cut short, returns its old map; follow with [`Self::commit`].
    pub fn recover(&mut self) -> Result<Option<Map<K, V>>> {
        let in_use = self.outer.get(&self.slot)?;
        if self.next_pin().exists() {
            let next = Map::open(&self.next_pin())?;
            if in_use == Some(next.shape().id) {
                return Ok(Some(std::mem::replace(&mut self.map, next)));
            }
            fs::remove_file(self.next_pin())?;
        }
        if in_use != Some(self.shape().id) {
            self.show_in_slot(self.slot, true)?;
        }
        Ok(None)
    }

    /// For a map that only the agent writes.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        let next = self.sibling(capacity)?;
        self.scan_batches(|keys, values| next.put_all(keys, values))?;
        self.swap(next)?;
        Ok(self.commit()?)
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

fn raw(map: &impl AsFd) -> u32 {
    map.as_fd().as_raw_fd().cast_unsigned()
}
