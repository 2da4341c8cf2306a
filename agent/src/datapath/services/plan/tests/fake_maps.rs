//! The Service maps in memory, read as the programs read them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use anyhow::{Result, ensure};
use shunt_common::{
    AddrPort,
    service::{
        Backend, Frontend, FrontendKey, MemberKey, PAGE_LEN, Page, Pool, PortId, PortInfo, RangeKey, SlotKey, Spares,
    },
};

use crate::datapath::services::plan::Store;

macro_rules! fake_maps {
    ($($name:ident: $key:ty => $value:ty,)*) => {
        #[derive(Clone, Default, PartialEq)]
        pub struct FakeMaps {
            $(pub $name: BTreeMap<$key, $value>,)*
            /// Every write fails once this many have been made.
            pub writes_left: Option<usize>,
        }

        $(impl Store<$key, $value> for FakeMaps {
            fn put(&mut self, keys: &[$key], values: &[$value]) -> Result<()> {
                keys.iter().zip(values).try_for_each(|(key, value)| self.spend().map(|()| _ = self.$name.insert(*key, *value)))
            }

            fn delete(&mut self, keys: &[$key]) -> Result<()> {
                keys.iter().try_for_each(|key| self.spend().map(|()| _ = self.$name.remove(key)))
            }

            fn scan(&self, visit: &mut dyn FnMut(&$key, &$value)) -> Result<()> {
                self.$name.iter().rev().for_each(|(key, value)| visit(key, value));
                Ok(())
            }
        })*
    };
}

fake_maps! {
    ports: PortId => PortInfo,
    ranges: RangeKey => u32,
    members: MemberKey => Backend,
    pages: SlotKey => Page,
    backends: SlotKey => Backend,
    spares: PortId => Spares,
    frontends: FrontendKey => Frontend,
}

/// The backends that clients inside and outside can get.
pub type Reach = [BTreeSet<AddrPort>; 2];

impl FakeMaps {
    fn spend(&mut self) -> Result<()> {
        ensure!(self.writes_left != Some(0), "injected failure");
        self.writes_left = self.writes_left.map(|left| left - 1);
        Ok(())
    }

    /// Each backend's share of the positions in a pool. Panics where a program would find nothing.
    fn shares(&self, Pool { set, count, table_len }: Pool) -> BTreeMap<AddrPort, usize> {
        let mut by_slot = vec![usize::from(table_len == 0); count as usize];
        for (index, first) in (0..).zip((0..table_len as usize).step_by(PAGE_LEN)) {
            let page = &self.pages[&SlotKey { set, index }];
            assert_eq!(page.tag, set);
            page.slots.iter().take(table_len as usize - first).for_each(|&slot| by_slot[usize::from(slot)] += 1);
        }
        let mut shares = BTreeMap::new();
        for (index, share) in (0..).zip(by_slot) {
            let backend = self.backends[&SlotKey { set, index }];
            assert_eq!(backend.tag, set);
            *shares.entry(backend.address()).or_default() += share;
        }
        shares
    }

    pub fn set(&self, id: u32) -> BTreeSet<AddrPort> {
        self.backends.iter().filter(|(key, _)| key.set == id).map(|(_, backend)| backend.address()).collect()
    }

    pub fn reach(&self) -> BTreeMap<FrontendKey, Reach> {
        let reach = |frontend: &Frontend| {
            [frontend.inside, frontend.outside].map(|pool| self.shares(pool).into_keys().collect())
        };
        self.frontends.iter().map(|(key, frontend)| (*key, reach(frontend))).collect()
    }

    /// Everything but the ids of sets and the order of their slots, which depend on history.
    pub fn dump(&self) -> String {
        let name =
            |id| self.ports.get(id).map(|port| String::from_utf8_lossy(&port.name).trim_end_matches('\0').to_owned());
        let name = |id| name(id).unwrap_or_else(|| "unnamed".into());
        let mut lines = Vec::new();
        for (key, frontend) in &self.frontends {
            assert_eq!(frontend.tag, key.tag());
            let Frontend { kind, algorithm, flags, affinity, .. } = frontend;
            let mut line = format!(
                "{} frontend {:?}/{:?} {kind:?} {algorithm:?} [{flags:?}]",
                name(&frontend.id),
                key.address(),
                key.proto
            );
            if *affinity != 0 {
                write!(line, " affinity={affinity}").unwrap();
            }
            write!(
                line,
                "\n    inside  {:?}\n    outside {:?}",
                self.shares(frontend.inside),
                self.shares(frontend.outside)
            )
            .unwrap();
            lines.push(line);
        }
        for (key, member) in &self.members {
            assert_eq!((member.tag, member.address()), (key.id as u32, key.address));
            lines.push(format!(
                "{} member {:?} [{:?}] node={:x}",
                name(&key.id),
                key.address,
                member.flags,
                member.node
            ));
        }
        for (id, spares) in &self.spares {
            assert_eq!(spares.tag, *id as u32);
            lines.push(format!("{} spares {:?}", name(id), self.shares(spares.pool)));
        }
        for range in self.ranges.keys() {
            let (addr, len) = range.prefix();
            lines.push(format!(
                "{} range {addr:?}/{len}",
                self.ports.get_key_value(&range.list()).map_or("unnamed".into(), |(id, _)| name(id))
            ));
        }
        lines.sort();
        lines.push(format!("{} ports, {} slots, {} pages", self.ports.len(), self.backends.len(), self.pages.len()));
        lines.join("\n")
    }
}
