//! Backend sets that have a lookup table. These never change, so all ports with the same backends share one.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState},
};

use shunt_common::service::{Algorithm, Backend, PAGE_LEN, Page, Pool, SlotKey};

use super::{
    desired::Member,
    lookup_table,
    sets::{SetIds, slot},
    writes::Plan,
};

/// What the kernel spends on a page.
const PAGE_KIB: usize = 1;

pub(super) struct LookupTable {
    /// Not tagged.
    pub slots: Box<[Backend]>,
    pub len: u32,
    /// The sum of its pages' [`page_digest`]s.
    pub digest: u64,
    recipe: Option<Recipe>,
    users: usize,
}

/// A hash of all that a table is built from, with a key that no tenant knows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Recipe(u64);

#[derive(Default)]
pub(super) struct Tables {
    by_id: HashMap<u32, LookupTable>,
    by_recipe: HashMap<Recipe, u32>,
    /// Finds the tables that were adopted, whose recipes are not known.
    by_content: HashMap<u64, u32>,
    hasher: RandomState,
    kibibytes: usize,
}

pub(super) fn pages(len: usize) -> usize {
    len.div_ceil(PAGE_LEN)
}

pub(super) fn kibibytes(len: usize) -> usize {
    pages(len) * PAGE_KIB
}

pub(super) fn page_digest(index: u32, slots: &[u16; PAGE_LEN]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((index, slots))
}

impl LookupTable {
    pub fn new(slots: impl Iterator<Item = Backend>, len: u32, digest: u64) -> Self {
        Self { slots: slots.map(|slot| Backend { tag: 0, ..slot }).collect(), len, digest, recipe: None, users: 0 }
    }

    pub fn entries(&self, set: u32) -> impl Iterator<Item = (SlotKey, Backend)> {
        (0..).zip(&self.slots).map(move |(index, slot)| (SlotKey { set, index }, Backend { tag: set, ..*slot }))
    }

    pub fn page_keys(&self, set: u32) -> impl Iterator<Item = SlotKey> {
        (0..pages(self.len as usize) as u32).map(move |index| SlotKey { set, index })
    }
}

impl Tables {
    pub fn kibibytes(&self) -> usize {
        self.kibibytes
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &LookupTable)> {
        self.by_id.iter().map(|(id, table)| (*id, table))
    }

    pub fn pool(&self, set: u32) -> Pool {
        self.by_id.get(&set).map_or_else(Pool::default, |table| Pool {
            set,
            count: table.slots.len() as u32,
            table_len: table.len,
        })
    }

    pub fn recipe(&self, members: &[Member], algorithm: Algorithm) -> Recipe {
        Recipe(self.hasher.hash_one((members, algorithm == Algorithm::MAGLEV)))
    }

    pub fn find(&self, recipe: Recipe) -> Option<u32> {
        self.by_recipe.get(&recipe).copied()
    }

    fn content(&self, table: &LookupTable) -> u64 {
        self.hasher.hash_one((&table.slots, table.len, table.digest))
    }

    /// For a table that is in the maps.
    pub fn insert(&mut self, id: u32, table: LookupTable) {
        self.kibibytes += kibibytes(table.len as usize);
        self.by_content.entry(self.content(&table)).or_insert(id);
        self.by_id.insert(id, table);
    }

    /// Builds the table, and writes it unless the maps hold it already.
    pub fn build(&mut self, plan: &mut Plan, ids: &mut SetIds, members: &[Member], algorithm: Algorithm) -> u32 {
        let places = lookup_table::build(members, algorithm);
        let page = |part: &[u16]| std::array::from_fn(|at| part.get(at).copied().unwrap_or(0));
        let pages: Vec<[u16; PAGE_LEN]> = places.chunks(PAGE_LEN).map(page).collect();
        plan.effort += places.len() / 16;
        let digest = (0..).zip(&pages).fold(0, |sum: u64, (index, page)| sum.wrapping_add(page_digest(index, page)));
        let table =
            LookupTable::new(members.iter().map(|member| slot(&member.backend, 0)), places.len() as u32, digest);
        let id = self.by_content.get(&self.content(&table)).copied().unwrap_or_else(|| {
            let id = ids.take();
            table.entries(id).for_each(|(key, slot)| plan.backends.put(key, slot));
            table.page_keys(id).zip(pages).for_each(|(key, slots)| plan.pages.put(key, Page { tag: id, slots }));
            self.insert(id, table);
            id
        });
        let recipe = self.recipe(members, algorithm);
        if let Some(other) = self.by_id.get_mut(&id).and_then(|table| table.recipe.replace(recipe)) {
            self.by_recipe.remove(&other);
        }
        self.by_recipe.insert(recipe, id);
        id
    }

    pub fn acquire(&mut self, id: u32) {
        self.by_id.entry(id).and_modify(|table| table.users += 1);
    }

    /// The last user removes it from the maps.
    pub fn release(&mut self, plan: &mut Plan, ids: &mut SetIds, id: u32) {
        self.by_id.entry(id).and_modify(|table| table.users -= 1);
        if self.by_id.get(&id).is_some_and(|table| table.users == 0)
            && let Some(table) = self.by_id.remove(&id)
        {
            table.entries(id).for_each(|(key, _)| plan.backends.remove(key));
            table.page_keys(id).for_each(|key| plan.pages.remove(key));
            self.kibibytes -= kibibytes(table.len as usize);
            table.recipe.and_then(|recipe| self.by_recipe.remove(&recipe));
            let content = self.content(&table);
            if self.by_content.get(&content) == Some(&id) {
                self.by_content.remove(&content);
            }
            ids.in_use.remove(&id);
        }
    }
}
