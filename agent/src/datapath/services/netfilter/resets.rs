//! Resets the connections to a backend that is both dead and removed from its Service.
//!
//! Netfilter does it, at the connection's next retransmission, however the connection got its backend. It takes three
//! things: probes have found the address dead; no packet has come from there since; and the client has sent the same
//! segment twice. So a working connection is never reset, even if its backend refuses probes, or its address is reused.
//!
//! The rules cost every packet a little. So they are in a table of their own, which exists only for an hour after an
//! address has died, and which the kernel removes when the agent ends.

use std::{
    collections::BTreeSet,
    io,
    time::{Duration, Instant},
};

use shunt_common::{Addr, AddrPort};

use super::{
    expression::*,
    rules::{Chain, base},
    sets::{Element, FAMILIES, Role},
    wire::{Connection, Edits},
};

/// After a write has failed.
const REST: Duration = Duration::from_secs(60);

pub struct Resets {
    name: String,
    table: Option<OwnedTable>,
    failed_at: Option<Instant>,
}

struct OwnedTable {
    connection: Connection,
    /// It may have more than the kernel's set, whose elements expire.
    gone: BTreeSet<AddrPort>,
    used_at: Instant,
}

impl Resets {
    pub fn new(scope: &str) -> Self {
        Self { name: format!("{}/resets", super::table_name(scope)), table: None, failed_at: None }
    }

    /// Starts to watch the segments for this address. What had left its Service at an earlier death may be back.
    pub fn note_death(&mut self, addr: &Addr) {
        self.change(|table| {
            let (mut added, mut removed) = (Edits::default(), Edits::default());
            // Removing an element that has expired would fail.
            for element in table.gone.extract_if(.., |backend| backend.addr == *addr).map(Element::gone) {
                added.add(&element);
                removed.remove(&element);
            }
            table.connection.send(added)?;
            removed.add(&Element::dead(addr));
            table.connection.send(removed)
        });
    }

    /// For a backend at a dead address.
    pub fn note_removal(&mut self, backend: AddrPort) {
        if self.table.as_ref().is_none_or(|table| !table.gone.contains(&backend)) {
            self.change(|table| {
                let mut edits = Edits::default();
                table.gone.insert(backend);
                // The address may have come back and died again, between two probes.
                [Element::gone(backend), Element::dead(&backend.addr)].iter().for_each(|one| edits.add(one));
                table.connection.send(edits)
            });
        }
    }

    /// A failure removes the table, so that connections only hang as they would under kube-proxy.
    fn change(&mut self, edit: impl FnOnce(&mut OwnedTable) -> io::Result<()>) {
        if self.failed_at.is_none_or(|at| at.elapsed() > REST)
            && let Err(error) = self.table().and_then(edit)
        {
            tracing::warn!("cannot have connections to a dead backend reset: {error}");
            (self.table, self.failed_at) = (None, Some(Instant::now()));
        }
    }

    pub fn remove_if_unused(&mut self) {
        self.table.take_if(|table| Some(table.used_at.elapsed()) > Role::Dead.lifetime());
    }

    fn table(&mut self) -> io::Result<&mut OwnedTable> {
        let table = match self.table.take() {
            Some(table) => table,
            None => {
                let connection = Connection::open(self.name.clone())?;
                let sets = [Role::Dead, Role::Gone, Role::Segments].into_iter();
                connection.define_own(sets.flat_map(|role| FAMILIES.map(|of| role.of(of))), &chains())?;
                OwnedTable { connection, gone: BTreeSet::new(), used_at: Instant::now() }
            }
        };
        Ok(self.table.insert(OwnedTable { used_at: Instant::now(), ..table }))
    }
}

fn chains() -> Vec<Chain> {
    let is_dead = |of, address: Field| family(of) + address.load() + is_in(Role::Dead.of(of), true);
    let revive = |of| {
        let source = addresses(of).source;
        // The resets themselves have the dead address as their source.
        is_dead(of, source) + arrives_by("lo", false) + source.load() + set_member(Role::Dead.of(of), false)
    };
    let reset = |of| {
        let Addresses { source, backend, .. } = addresses(of);
        let is_gone = key(&[backend, BACKEND_PORT]) + is_in(Role::Gone.of(of), true);
        let (segment, segments) = (key(&[source, SOURCE_PORT, SEQUENCE]), Role::Segments.of(of));
        let to_dead = is_dead(of, backend) + DIRECTION.is(&[0]) + tcp_syn(false);
        [
            to_dead.clone() + is_gone + segment.clone() + is_in(segments, true) + reject_with_reset(),
            to_dead + segment + set_member(segments, true),
        ]
    };
    let (revivals, resets) = (FAMILIES.map(revive), FAMILIES.map(reset).concat());
    // Before DNAT: a reset for a bridge's port skips netfilter, so it must have the Service's address from the start.
    let priority = libc::NF_IP_PRI_CONNTRACK + 10;
    vec![
        base("prerouting", ("filter", libc::NF_INET_PRE_ROUTING, priority), revivals.into_iter().chain(resets.clone())),
        base("output", ("filter", libc::NF_INET_LOCAL_OUT, priority), resets),
    ]
}
