//! Gives the maps that the programs write their configured sizes, with every flow carried over.

use anyhow::Result;
use bytemuck::{Pod, bytes_of};
use shunt_common::{
    flow::{TimedFlow, Tuple},
    wire::ETHERNET_LEN,
};

use super::{
    Maps, Sizes,
    bpf::{Map, Program, Programs, Table, sys},
};

/// The slot of `new_flows` in which the programs also look.
const PREVIOUS: u32 = 1;

/// Puts each map in its slot, and finishes any resize that a crash cut short.
pub fn recover(maps: &mut Maps, programs: &Programs) -> Result<()> {
    macro_rules! finish {
        ($($table:expr),*) => {$(
            if $table.recover()?.is_some() {
                $table.commit()?;
            }
        )*};
    }
    let Maps { services: s, devices: d, flows, nodes, inherited, .. } = maps;
    finish!(s.frontends, s.backends, s.pages, s.members, s.ports, d.devices, d.addresses, nodes, inherited);
    finish!(flows.new, flows.affinity);
    if flows.new.is_slot_filled(PREVIOUS)? {
        flows.new.show_in_slot(PREVIOUS, false)?;
    }
    for table in [&mut flows.tcp, &mut flows.udp] {
        if let Some(old) = table.recover()? {
            finish_established(table, &old, programs)?;
        }
    }
    Ok(())
}

pub fn apply(maps: &mut Maps, sizes: &Sizes, programs: &Programs) -> Result<()> {
    let flows = &mut maps.flows;
    for (table, wanted, flag) in [(&mut flows.tcp, sizes.tcp_flows, "tcp"), (&mut flows.udp, sizes.udp_flows, "udp")] {
        if table.capacity() == 2 * wanted {
            continue;
        }
        let in_use = table.count()? as u32;
        if in_use > 2 * wanted {
            tracing::warn!("--max-{flag}-flows is below the {} flows that exist; the table stays as it is", in_use / 2);
            continue;
        }
        // A flow that is established between the two copies is still among the new flows, and is found there.
        let old = copy_and_swap(table, 2 * wanted)?;
        finish_established(table, &old, programs)?;
    }
    if flows.new.capacity() != 2 * sizes.new_flows {
        flows.new.show_in_slot(PREVIOUS, true)?;
        let next = flows.new.sibling(2 * sizes.new_flows)?;
        let old = flows.new.swap(next)?;
        copy_missing(&old, &flows.new)?;
        flows.new.commit()?;
        flows.new.show_in_slot(PREVIOUS, false)?;
    }
    if flows.affinity.capacity() != sizes.affinity {
        let old = copy_and_swap(&mut flows.affinity, sizes.affinity)?;
        copy_missing(&old, &flows.affinity)?;
        flows.affinity.commit()?;
    }
    Ok(())
}

fn copy_and_swap<K: Pod, V: Pod>(table: &mut Table<K, V>, capacity: u32) -> Result<Map<K, V>> {
    let next = table.sibling(capacity)?;
    copy_missing(table, &next)?;
    Ok(table.swap(next)?)
}

fn copy_missing<K: Pod, V: Pod>(from: &Map<K, V>, to: &Map<K, V>) -> Result<()> {
    Ok(from.scan_batches(|keys, values| {
        keys.iter().zip(values).try_for_each(|(key, value)| match to.put_new(key, value) {
            // Flows that arrived since the count. They are still among the new flows.
            Err(error) if error.raw_os_error() == Some(libc::E2BIG) => Ok(()),
            result => result.map(drop),
        })
    })?)
}

fn finish_established(table: &Table<Tuple, TimedFlow>, old: &Map<Tuple, TimedFlow>, programs: &Programs) -> Result<()> {
    copy_missing(old, table)?;
    // Only a program can start a timer.
    let arm = programs.get(Program::ArmTimer)?;
    table.scan_batches(|keys, entries| {
        let clients = keys.iter().zip(entries).filter(|(_, entry)| !entry.flow.is_reply());
        clients
            .map(|(key, _)| [&[0; ETHERNET_LEN as usize], bytes_of(key)].concat())
            .try_for_each(|frame| sys::test_run(arm, &frame, &[], 0).map(drop))
    })?;
    Ok(table.commit()?)
}
