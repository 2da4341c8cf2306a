//! Keeps a client with the backend that the fallback gave it.
//!
//! The fallback serves a pod whose device has no programs, and a frontend for a moment before the programs know it. It
//! cannot write the `affinity` map, but its choice is in the kernel's conntrack.

use std::{io, path::Path};

use anyhow::Result;
use shunt_common::{
    service::{Affinity, AffinityKey, Frontend},
    wire::Proto,
};

use super::kernel_flows::{self, KernelFlow};
use crate::datapath::kernel::{
    affinity,
    maps::{self, Maps},
};

/// Reads the kernel's conntrack only if some Service has affinity.
pub fn adopt_all(maps: &Path) -> Result<()> {
    let maps = Maps::open(maps)?;
    if !affinity::is_in_use(&maps)? {
        return Ok(());
    }
    let (tables, mut outcome) = (maps.tables()?, Ok(()));
    kernel_flows::visit_translated(|flow| {
        if let Some((_, frontend)) = tables.find_frontend(flow.original.destination(), flow.original.proto)
            && outcome.is_ok()
        {
            outcome = adopt(&maps, &flow, &frontend);
        }
    })?;
    Ok(outcome?)
}

/// Makes the flow's backend its client's, unless a program chose that backend.
pub fn adopt(maps: &Maps, flow: &KernelFlow, frontend: &Frontend) -> io::Result<()> {
    let (key, backend) =
        (AffinityKey { id: frontend.id, client: flow.original.src }, frontend.member_at(flow.reply.source()));
    if frontend.affinity == 0
        || !maps.is_serving(frontend.id, backend)?
        || maps.flows.recent.get(&flow.original)?.is_some()
        // A connection outlives its record in `recent`, and may be older than the client's session.
        || flow.original.proto == Proto::TCP && maps.flows.affinity.get(&key)?.is_some()
    {
        return Ok(());
    }
    let session = Affinity { addr: backend.addr, port: backend.port, _pad: 0, used_at: maps::now() };
    affinity::unless_full(maps.flows.affinity.put(&key, &session))
}
