//! Tells whether the maps hold what was planned, in one pass and with no memory, so that it can be asked often.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::Result;
use bytemuck::{Pod, bytes_of};
use shunt_common::service::{
    Backend, Frontend, FrontendKey, MemberKey, Page, PortId, PortInfo, RangeKey, SlotKey, Spares,
};

use super::{planner::Planner, tables::page_digest, writes::ServiceStore};

/// The same for the same entries, in any order.
#[derive(Default, PartialEq)]
struct Digest(u64);

impl Digest {
    fn add(&mut self, key: &impl Pod, value: &impl Pod) {
        self.add_hash(BuildHasherDefault::<DefaultHasher>::new().hash_one((bytes_of(key), bytes_of(value))));
    }

    fn add_hash(&mut self, hash: u64) {
        self.0 = self.0.wrapping_add(hash);
    }
}

impl Planner {
    /// If not, adopt the maps again to repair them. Every plan must have been applied.
    pub fn agrees_with(&self, maps: &impl ServiceStore) -> Result<bool> {
        let mut found = Digest::default();
        maps.scan(&mut |key: &FrontendKey, frontend: &Frontend| {
            found.add(key, &Frontend { round_robin: 0, ..*frontend })
        })?;
        maps.scan(&mut |key: &SlotKey, backend: &Backend| found.add(key, backend))?;
        maps.scan(&mut |key: &MemberKey, member: &Backend| found.add(key, member))?;
        maps.scan(&mut |id: &PortId, spares: &Spares| found.add(id, spares))?;
        maps.scan(&mut |id: &PortId, _: &PortInfo| found.add(id, &()))?;
        maps.scan(&mut |key: &SlotKey, page: &Page| {
            found.add(key, &page.tag);
            found.add_hash(page_digest(key.index, &page.slots));
        })?;
        maps.scan(&mut |range: &RangeKey, _: &u32| {
            if range.list() > RangeKey::LAST_RESERVED {
                found.add(range, &());
            }
        })?;
        Ok(found == self.digest())
    }

    fn digest(&self) -> Digest {
        let mut digest = Digest::default();
        for (id, port) in self.ports.iter() {
            digest.add(&id, &());
            port.frontends.iter().for_each(|(key, frontend)| digest.add(key, frontend));
            port.members.iter().for_each(|member| digest.add(&MemberKey { id, address: member.address() }, member));
            port.spares.iter().for_each(|spares| digest.add(&id, &**spares));
            port.ranges.iter().for_each(|range| digest.add(range, &()));
            for set in &port.sets {
                set.slots(&port.members).enumerate().for_each(|(index, slot)| digest.add(&set.key(index), &slot));
            }
        }
        for (id, table) in self.ports.tables.iter() {
            table.entries(id).for_each(|(key, slot)| digest.add(&key, &slot));
            table.page_keys(id).for_each(|key| digest.add(&key, &id));
            digest.add_hash(table.digest);
        }
        digest
    }
}
