//! Moves the flows of layout 1, whose conntrack had other types, under traffic.
//!
//! A flow's two directions may meet different hooks, so all hooks must change tables at one instant:
//!
//! 1. Each hook gets a program that only calls the old one.
//! 2. The flows are copied, so that no new flow can take their ports.
//! 3. One word is set. From then on those programs move a packet's flow, and call the new ones.
//! 4. The other flows are moved.
//! 5. Each hook gets its new program.
//!
//! The datapath serves after any step, and each step can be repeated. Layout 2 took the same steps with the same word
//! and table, so what it left half done is finished from where it stands.

use std::{
    collections::{BTreeSet, HashMap},
    os::fd::AsFd,
    path::PathBuf,
};

use anyhow::{Context, Result};
use aya::programs::loaded_programs;
use bytemuck::{Pod, bytes_of};
use shunt_common::{
    conntrack::quota_of,
    flow::{FlowFlags, Side, Tuple},
    layout1::{Flow, PROGRAMS_PER_LAYOUT, TimedFlow},
    node::control,
    wire::ETHERNET_LEN,
};

use crate::{
    datapath::kernel::{
        attach::tc::Tc,
        bpf::{Map, OLD_ESTABLISHED, OLD_NEW, Program, Programs, SWITCH, sys},
        maps::Maps,
        state::State,
    },
    node::program_name,
};

/// Room for the flows that the old programs open during the upgrade.
const SPARE_FLOWS: u32 = 32_768;

pub struct Migration {
    old_maps: PathBuf,
    tc: Tc,
    hooks: Vec<SwitchedHook>,
}

struct SwitchedHook {
    ifindex: u32,
    side: Side,
    /// An index into [`Program::PACKET_PROGRAMS`].
    kind: usize,
    /// The program there, unless it is already the one of step 1.
    plain_program: Option<u32>,
}

impl Migration {
    /// Has the kernel verify all that the upgrade needs, and changes nothing.
    pub fn prepare(state: &State, old_maps: PathBuf, programs: &Programs) -> Result<Self> {
        let tc = Tc::new(state)?;
        let attached = tc.attached()?;
        let ids: BTreeSet<u32> = attached.iter().map(|&(.., id)| id).collect();
        let ours = loaded_programs().flatten().filter(|program| ids.contains(&program.id()));
        let names: HashMap<_, _> = ours.map(|one| (one.id(), program_name::of(&one))).collect();
        let hook = |(ifindex, side, id)| {
            let name = names.get(&id)?;
            let kind_among = |programs: [Program; 4]| programs.iter().position(|program| program.name() == name);
            let plain = kind_among(Program::PACKET_PROGRAMS);
            Some(SwitchedHook {
                ifindex,
                side,
                kind: plain.or(kind_among(Program::MIGRATING))?,
                plain_program: plain.map(|_| id),
            })
        };
        let mut hooks: Vec<_> = attached.into_iter().filter_map(hook).collect();
        hooks.sort_by_key(|hook| hook.side == Side::INGRESS);
        let needed = hooks.iter().flat_map(|hook| [Program::PACKET_PROGRAMS[hook.kind], Program::MIGRATING[hook.kind]]);
        programs.verify(&needed.chain([Program::Import]).collect::<Vec<_>>())?;
        Ok(Self { old_maps, tc, hooks })
    }

    /// How many flows each quota must have room for.
    pub fn flows(&self) -> Result<[u32; 2]> {
        let mut counts = [SPARE_FLOWS; 2];
        self.keys()?.iter().for_each(|key| counts[quota_of(key.proto) as usize] += 1);
        Ok(counts)
    }

    pub fn run(&self, maps: &Maps, programs: &Programs) -> Result<()> {
        let has_switched = maps.read_control(control::MIGRATED)? != 0;
        let slots = Map::<u32, u32>::open(&self.old_maps.join(SWITCH.1))?;
        for hook in &self.hooks {
            let slot = hook.kind as u32;
            if let Some(old) = hook.plain_program.filter(|_| !has_switched) {
                slots.put(&slot, &sys::raw(sys::open_program(old)?.as_fd()))?;
            }
            slots.put(&(PROGRAMS_PER_LAYOUT + slot), &sys::raw(programs.get(Program::PACKET_PROGRAMS[hook.kind])?))?;
        }
        step(1, "attaching the switch");
        self.attach(programs, Program::MIGRATING)?;
        if !has_switched {
            step(2, "copying the flows");
            import(programs, &self.keys()?)?;
            step(3, "switching");
            maps.control.put(&control::MIGRATED, &1)?;
        }
        step(4, "moving the flows");
        // An old program may still be opening a flow.
        maps.flows.conntrack.wait_for_programs()?;
        let mut keys = self.keys()?;
        maps.flows
            .conntrack
            .scan_both(|key, entry| keys.extend(entry.rule.has(FlowFlags::PROVISIONAL).then_some(*key)))?;
        let lost = import(programs, &keys)?;
        if lost > 0 {
            tracing::warn!("{lost} flows of layout 1 found no room, or their port taken, and are lost");
        }
        step(5, "attaching the new programs");
        self.attach(programs, Program::PACKET_PROGRAMS)
    }

    fn attach(&self, programs: &Programs, by_kind: [Program; 4]) -> Result<()> {
        for &SwitchedHook { ifindex, side, kind, .. } in &self.hooks {
            let swapped = self.tc.swap(ifindex, side, programs.get(by_kind[kind])?);
            // A pod may end at any moment.
            if self.tc.mechanism(ifindex, side).is_some() {
                swapped.with_context(|| format!("cannot replace the program on device {ifindex}"))?;
            }
        }
        Ok(())
    }

    /// The original key of each flow in the old tables.
    fn keys(&self) -> Result<Vec<Tuple>> {
        let mut keys = Vec::new();
        for slot in [0, 1] {
            self.scan(OLD_ESTABLISHED.1, slot, &mut keys, |entry: &TimedFlow| &entry.flow)?;
        }
        self.scan(OLD_NEW.1, 0, &mut keys, |flow: &Flow| flow)?;
        keys.sort_unstable();
        keys.dedup();
        Ok(keys)
    }

    fn scan<V: Pod>(&self, outer: &str, slot: u32, keys: &mut Vec<Tuple>, flow: fn(&V) -> &Flow) -> Result<()> {
        let Some(table) = Map::open(&self.old_maps.join(outer))?.inner::<Tuple, V>(slot)? else { return Ok(()) };
        Ok(table.scan(|key, value| keys.extend((!flow(value).rule.is_reply()).then_some(*key)))?)
    }
}

fn step(number: u32, what: &str) {
    tracing::info!("upgrading from layout 1, step {number} of 5: {what}");
}

/// Returns how many flows it could not store.
fn import(programs: &Programs, keys: &[Tuple]) -> Result<usize> {
    let (program, mut lost) = (programs.get(Program::Import)?, 0);
    for key in keys {
        let frame = [&[0; ETHERNET_LEN as usize], bytes_of(key)].concat();
        lost += usize::from(sys::test_run(program, &frame, &[], 0)?.verdict != 0);
    }
    Ok(lost)
}
