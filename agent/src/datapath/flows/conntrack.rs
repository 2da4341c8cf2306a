//! The agent's part in shunt's own conntrack: its limits, timeouts and size, and the upkeep that the programs leave
//! undone when idle.
//!
//! A table's buckets are paid for at once, and most nodes never use it. So it stays small until a Service needs it, and
//! then gets its full size, which lasts without the agent. The old map serves its flows until they have ended.

use std::{
    collections::HashSet,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use ring::rand::{SystemRandom, generate};
use shunt_common::{
    conntrack::{self, Limits, Settings, TICKETS_PER_PAGE, Timeouts},
    node::control,
    time,
};

use crate::datapath::{
    kernel::{
        affinity,
        bpf::{Map, Program, Programs, sys},
        maps::{FlowMaps, Maps},
    },
    sizes::Sizes,
};

const SMALLEST_TABLE: u32 = 4096;
const TICK: Duration = Duration::from_secs(1);
/// In ticks, how often expired affinity and an emptied table are removed.
const SWEEP_PERIOD: u64 = 10;
/// In ticks, how often the server filter forgets the backends that have no flows any more.
const FILTER_PERIOD: u64 = 600;

pub struct Conntrack {
    maps: FlowMaps,
    sizes: Sizes,
    /// How many entries an upgrade may bring.
    imported: u32,
    needs_room: bool,
    /// The table cannot be replaced yet, since the one before it still has flows.
    is_waiting: bool,
}

/// Gives the table its full size on demand.
#[derive(Clone)]
pub struct Room {
    conntrack: Arc<Mutex<Conntrack>>,
    is_ensured: Arc<AtomicBool>,
}

impl Room {
    /// Comes before any frontend that opens flows in the table.
    pub fn ensure(&self) -> Result<()> {
        if !self.is_ensured.load(Ordering::Acquire) {
            let mut conntrack = self.lock();
            conntrack.needs_room = true;
            conntrack.fit()?;
            self.is_ensured.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Conntrack> {
        self.conntrack.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Conntrack {
    /// Gives the programs their limits and timeouts, with room for the `imported` flows of each quota, and keeps every
    /// flow.
    pub fn configure(maps: FlowMaps, sizes: Sizes, imported: [u32; 2], needs_room: bool) -> Result<Self> {
        if maps.read_settings()?.stride == 0 {
            let words = Map::<u32, u32>::open(&maps.affinity.folder().join("control"))?;
            words.put(&control::CONNTRACK_UNUSED, &(imported == [0; 2]).into())?;
            maps.settings.put(&0, &first_settings()?)?;
        }
        maps.timeouts.put(&0, &kernel_timeouts())?;
        let mut this = Self { maps, sizes, imported: entries_for(imported), needs_room, is_waiting: false };
        this.fit()?;
        Ok(this)
    }

    /// Does the upkeep until the programs are dropped.
    pub fn start(self, programs: &Arc<Programs>) -> Result<Room> {
        let (programs, folder) = (Arc::downgrade(programs), self.maps.affinity.folder().to_owned());
        let room = Room { conntrack: Arc::new(Mutex::new(self)), is_ensured: Arc::default() };
        let (shared, mut was_full) = (room.clone(), false);
        let tend = move || {
            for tick in 1.. {
                let Some(programs) = sleep_while(&programs) else { return };
                let tended = expire(&programs).and_then(|()| shared.lock().tend(tick));
                tended.unwrap_or_else(|error| tracing::error!("cannot tend the conntrack table: {error:#}"));
                if tick % SWEEP_PERIOD == 0
                    && let Err(error) = sweep_affinity(&folder, &mut was_full)
                {
                    tracing::error!("cannot remove expired session affinity: {error:#}");
                }
            }
        };
        thread::Builder::new().name("conntrack".into()).spawn(tend)?;
        Ok(room)
    }

    fn tend(&mut self, tick: u64) -> Result<()> {
        self.maps.timeouts.put(&0, &kernel_timeouts())?;
        if tick.is_multiple_of(SWEEP_PERIOD) {
            self.fit()?;
        }
        if tick.is_multiple_of(FILTER_PERIOD) {
            self.refresh_filter()?;
        }
        Ok(())
    }

    /// Sizes the tables and sets the limits. A limit that was lowered evicts no live flow.
    fn fit(&mut self) -> Result<()> {
        let (Sizes { tcp_flows, udp_flows, .. }, FlowMaps { conntrack, tickets, .. }) = (self.sizes, &mut self.maps);
        let (full, capacity) = (entries_for([tcp_flows, udp_flows]).max(SMALLEST_TABLE), conntrack.capacity());
        // An earlier agent's frontends may be using the room that it made.
        let entries = if self.needs_room { full } else { full.min(capacity) }.max(self.imported);
        // A flow has up to two tickets, as it has two entries.
        let pages = if entries < SMALLEST_TABLE { 0 } else { entries / TICKETS_PER_PAGE + SMALLEST_TABLE };

        conntrack.repair_pin()?;
        tickets.repair_pin()?;
        // The last page of an idle queue stays for good, though it has no ticket.
        if tickets.capacity() < pages && tickets.release_previous(|page| page.iter().any(|one| one.is_present != 0))? {
            tickets.replace_in_use(pages)?;
        }
        if conntrack.release_previous(|_| true)? && (capacity < entries || capacity / 2 >= entries) {
            conntrack.replace_in_use(entries)?;
        }

        let room = conntrack.capacity().min(tickets.capacity().saturating_mul(TICKETS_PER_PAGE));
        let is_waiting = room < entries;
        if is_waiting && !self.is_waiting {
            tracing::warn!(
                "conntrack has room for {} flows, and gets more once those from before its last resize have ended",
                room / 2
            );
        }
        self.is_waiting = is_waiting;
        let mut limits = limits(&self.sizes, if is_waiting { room / 2 } else { u32::MAX });
        leave_headroom(&mut limits, room / 2);
        Ok(self.maps.settings.put(&0, &Settings { limits, ..self.maps.read_settings()? })?)
    }

    /// Renews the slots of the flows that exist. A slot is empty only once it has missed two rounds, since a program may
    /// still be writing the last generation.
    pub fn refresh_filter(&self) -> Result<()> {
        let mut settings = self.maps.read_settings()?;
        settings.generation += 1;
        self.maps.settings.put(&0, &settings)?;
        let mut slots = HashSet::new();
        self.maps.conntrack.scan_both(|key, entry| _ = slots.insert(conntrack::filter_slot_of(key, &entry.rule)))?;
        slots.iter().try_for_each(|slot| self.maps.server_filter.put(slot, &settings.generation))?;
        settings.oldest_generation = settings.generation - 1;
        Ok(self.maps.settings.put(&0, &settings)?)
    }
}

fn entries_for([tcp, udp]: [u32; 2]) -> u32 {
    tcp.saturating_add(udp).saturating_mul(2)
}

/// By quota, for a table that holds `room` flows.
fn limits(sizes: &Sizes, room: u32) -> [Limits; 2] {
    let tcp = sizes.tcp_flows.min(room - sizes.udp_flows.min(room / 2));
    [(tcp, sizes.tcp_flows), (sizes.udp_flows.min(room - tcp), sizes.udp_flows)].map(|(flows, most)| {
        // A flood must not fill the room that there is so far.
        let new_flows = if flows < most { sizes.new_flows.min(flows - flows / 4) } else { sizes.new_flows };
        Limits { flows: flows.cast_signed(), new_flows: new_flows.cast_signed() }
    })
}

/// A flow that a CPU is storing or removing has entries, but is not counted. With no room for those, a table at its
/// limits would refuse a flow for which another has just been evicted. Growing the table could double its buckets.
fn leave_headroom([tcp, udp]: &mut [Limits; 2], room: u32) {
    let wanted = 2 * aya::util::nr_cpus().unwrap_or(1) as i64;
    let spare = i64::from(room) - i64::from(tcp.flows) - i64::from(udp.flows);
    udp.flows -= (wanted - spare.max(0)).clamp(0, (udp.flows / 2).into()) as i32;
}

/// Those of the kernel's conntrack in this network namespace.
fn kernel_timeouts() -> Timeouts {
    let read =
        |name, usual| crate::node::conntrack::setting(name).map_or(usual, |count| time::seconds(count.min(1 << 24)));
    Timeouts {
        established: read("tcp_timeout_established", Timeouts::USUAL.established),
        close_wait: read("tcp_timeout_close_wait", Timeouts::USUAL.close_wait),
        udp: read("udp_timeout", Timeouts::USUAL.udp),
        udp_stream: read("udp_timeout_stream", Timeouts::USUAL.udp_stream),
    }
}

fn sweep_affinity(folder: &Path, was_full: &mut bool) -> Result<()> {
    let maps = Maps::open(folder)?;
    let is_full = affinity::expire(&maps)?;
    if is_full && !*was_full {
        tracing::warn!(
            "session affinity is full, with {} clients. Further ones go by a hash of their address, and may move when \
             a Service's endpoints change: raise --max-affinity",
            maps.flows.affinity.capacity()
        );
    }
    *was_full = is_full;
    Ok(maps.control.increase(control::AFFINITY_FULL, is_full.into())?)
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
