//! The agent's part in conntrack: its limits and table sizes, and the upkeep that the programs leave undone when idle.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use ring::rand::{SystemRandom, generate};
use shunt_common::conntrack::{self, Limits, Settings, TICKETS_PER_PAGE};

use super::{
    bpf::{Program, Programs, sys},
    maps::FlowMaps,
    sizes::Sizes,
};

/// A table's buckets are paid for at once, so a quota gets room for this many flows first, and more as it fills.
const FIRST_ROOM: u32 = 131_072;
const SMALLEST_TABLE: u32 = 4096;
const TICK: Duration = Duration::from_secs(1);
/// How often the server filter forgets the backends that have no flows any more.
const FILTER_PERIOD: Duration = Duration::from_secs(600);

pub struct Conntrack {
    maps: FlowMaps,
    sizes: Sizes,
}

impl Conntrack {
    /// Gives the programs their limits, with room for the `expected` flows of each quota, and keeps every flow.
    pub fn configure(maps: FlowMaps, sizes: Sizes, expected: [u32; 2]) -> Result<Self> {
        let mut this = Self { maps, sizes };
        this.maps.conntrack.finish_resize()?;
        this.maps.tickets.finish_resize()?;
        if this.maps.affinity.capacity() != sizes.affinity {
            this.maps.affinity.resize_cache(sizes.affinity)?;
        }
        if this.maps.read_settings()?.stride == 0 {
            this.maps.settings.put(&0, &first_settings()?)?;
        }
        this.fit(expected, true)?;
        Ok(this)
    }

    /// Keeps up with the flows until the programs are dropped.
    pub fn start(mut self, programs: &Arc<Programs>) -> Result<()> {
        let (programs, mut filtered_at) = (Arc::downgrade(programs), Instant::now());
        let tend = move || {
            while let Some(programs) = sleep_while(&programs) {
                let mut tended = self.fit([0; 2], false).and_then(|()| expire(&programs));
                if filtered_at.elapsed() >= FILTER_PERIOD {
                    filtered_at = Instant::now();
                    tended = tended.and_then(|()| self.refresh_filter());
                }
                tended.unwrap_or_else(|error| tracing::error!("cannot tend the conntrack table: {error:#}"));
            }
        };
        thread::Builder::new().name("conntrack".into()).spawn(tend)?;
        Ok(())
    }

    /// Gives each quota twice the room that it uses, up to its limit.
    fn fit(&mut self, expected: [u32; 2], may_shrink: bool) -> Result<()> {
        let (mut settings, usage) = (self.maps.read_settings()?, self.maps.read_usage()?);
        let (before, mut entries) = (settings, 0);
        for (quota, most) in [self.sizes.tcp_flows, self.sizes.udp_flows].into_iter().enumerate() {
            let tickets = usage[quota].queues.iter().map(conntrack::Ends::length).fold(0, u32::saturating_add);
            let in_use = usage[quota].total().max(0).cast_unsigned().max(expected[quota]);
            let had = if may_shrink { 0 } else { settings.limits[quota].flows.cast_unsigned() };
            let room = (2 * in_use).next_power_of_two().max(FIRST_ROOM).max(had).min(most);
            // A flood must not fill the room that there is so far.
            let new_flows = if room < most { self.sizes.new_flows.min(room * 3 / 4) } else { self.sizes.new_flows };
            settings.limits[quota] = Limits { flows: room.cast_signed(), new_flows: new_flows.cast_signed() };
            // A limit that was lowered evicts no live flow, so the table must still hold them all.
            entries += if may_shrink { (2 * room.max(in_use)).max(tickets) } else { 2 * room };
        }
        let entries = entries.max(SMALLEST_TABLE);
        let needs_resize = |capacity: u32| capacity < entries || may_shrink && capacity >= 2 * entries;
        if may_shrink && before.limits != [Limits::default(); 2] {
            self.lower_limits(before, &settings)?;
        }
        // Pages are written in place, which a copy could miss. So they get room for the limits at once, which is cheap.
        let most = 2 * (self.sizes.tcp_flows + self.sizes.udp_flows);
        let pages = most.max(entries) / TICKETS_PER_PAGE + SMALLEST_TABLE;
        if self.maps.tickets.capacity() < pages {
            self.maps.tickets.resize_in_use(pages)?;
        }
        if needs_resize(self.maps.conntrack.capacity()) {
            self.maps.conntrack.resize_in_use(entries)?;
        }
        if settings != before {
            self.maps.settings.put(&0, &settings)?;
        }
        Ok(())
    }

    /// Before a table shrinks, the programs must stop filling it beyond its new size.
    fn lower_limits(&self, mut settings: Settings, wanted: &Settings) -> Result<()> {
        for (limits, wanted) in settings.limits.iter_mut().zip(wanted.limits) {
            limits.flows = limits.flows.min(wanted.flows);
        }
        Ok(self.maps.settings.put(&0, &settings)?)
    }

    /// Renews the slots of the flows that exist. A slot is empty only once it has missed two rounds, since a program may
    /// still be writing the last generation.
    pub fn refresh_filter(&self) -> Result<()> {
        let mut settings = self.maps.read_settings()?;
        settings.generation += 1;
        self.maps.settings.put(&0, &settings)?;
        let mut slots = HashSet::new();
        self.maps.conntrack.scan(|key, entry| _ = slots.insert(conntrack::filter_slot_of(key, &entry.rule)))?;
        slots.iter().try_for_each(|slot| self.maps.server_filter.put(slot, &settings.generation))?;
        settings.oldest_generation = settings.generation - 1;
        Ok(self.maps.settings.put(&0, &settings)?)
    }
}

fn sleep_while(programs: &Weak<Programs>) -> Option<Arc<Programs>> {
    thread::sleep(TICK);
    programs.upgrade()
}

/// Removes every flow whose ticket is due and that has expired.
pub fn expire(programs: &Programs) -> Result<()> {
    let program = programs.get(Program::Expire)?;
    while sys::test_run(program, &[0; 60], &[], 0)?.verdict != 0 {}
    Ok(())
}

fn first_settings() -> Result<Settings> {
    let random =
        generate::<[u8; 8]>(&SystemRandom::new()).map_err(|_| anyhow::anyhow!("the kernel gave no randomness"))?;
    let [secret, start]: [u32; 2] = bytemuck::cast(random.expose());
    let is_prime = |number: &u32| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    let stride = (0x1_0000 + start % 0x1_0000..).find(is_prime).unwrap_or(0x1_0001);
    Ok(Settings { secret, stride, generation: 1, oldest_generation: 1, ..Settings::default() })
}
