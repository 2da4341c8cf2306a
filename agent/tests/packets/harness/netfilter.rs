//! What the programs ask of netfilter, and netfilter's part in admitting a DSR flow.

use std::net::{IpAddr, SocketAddr};

use shunt_common::{AddrPort, netfilter::Directive};
use shunt_services::Service;

use super::*;

/// The programs' `Tag::ADMITTED`.
const ADMITTED_TAG: u16 = 13;

impl Node {
    /// As the agent does before a frontend leads to them.
    pub(super) fn give_ids(&mut self, service: &Service) {
        for endpoint in service.ports.iter().flat_map(|port| &port.endpoints) {
            let (ids, address) = (&mut self.maps.backend_ids, AddrPort::from(endpoint.address));
            if ids.get(&address).unwrap().is_none() {
                let id = Directive::FIRST_ID + ids.count().unwrap() as u32;
                ids.put_all(&[address], &[id]).unwrap();
            }
        }
    }

    /// The priority that sends a flow to `backend`, written out without shunt's own code.
    pub fn directive_to(&self, backend: SocketAddr, masquerades: bool) -> Directive {
        let id = self.maps.backend_ids.get(&backend.into()).unwrap().expect("the backend has no id");
        Directive(if masquerades { 0xd100_0000 } else { 0xd000_0000 } | id)
    }

    pub fn dnat_to(&self, backend: Host) -> Directive {
        self.directive_to(self.at(backend, BACKEND_PORT), false)
    }

    pub fn masquerade_to(&self, backend: Host) -> Directive {
        self.directive_to(self.at(backend, BACKEND_PORT), true)
    }

    pub fn local_dsr_to(&self, backend: Host) -> Directive {
        Directive(self.dnat_to(backend).0 | 0x0400_0000)
    }

    pub fn ask_about(&self, backend: Host) -> Directive {
        Directive(self.dnat_to(backend).0 | 0x0800_0000)
    }

    /// The packet goes on to netfilter as it came.
    #[track_caller]
    pub fn assert_directs(&mut self, device: Device, packet: &Packet, directive: Directive) {
        self.run(Hook::In(device), &packet.bytes()).assert_directed(directive, &[]);
    }

    /// A packet arrives by the uplink. If the programs ask netfilter about it, it is admitted.
    #[track_caller]
    pub fn enter(&mut self, packet: &Packet) -> Outcome {
        let outcome = self.run(Hook::In(UPLINK), &packet.bytes());
        if outcome.verdict != Verdict::Pass || !outcome.directive.has(Directive::ASK) {
            return outcome;
        }
        outcome.assert_directed(outcome.directive, &[]);
        let ids = self.maps.backend_ids.entries().unwrap();
        let (backend, _) = ids.into_iter().find(|(_, id)| *id == outcome.directive.0 & Directive::NUMBER_MASK).unwrap();
        self.admit(packet, backend.addr.into())
    }

    /// Netfilter lets the packet out with its backend's address, and the egress program sends it in again as it was.
    #[track_caller]
    pub fn admit(&mut self, packet: &Packet, backend: IpAddr) -> Outcome {
        let leaving = packet.between(packet.src, (backend, packet.dst.port()).into());
        let taken = self.run_forwarded(UPLINK, &leaving.bytes(), Directive::admitted(&packet.dst.ip().into()));
        let packet = &packet.bytes();
        taken.assert_is(Verdict::Redirect, packet);
        assert_eq!(taken.macs, [UPLINK.mac(), UPLINK.neighbour_mac()]);
        // A test run's `tc_index` is always zero, so zero is made to stand for the tag.
        let usual = self.maps.read_config().unwrap().redirect_tag;
        self.configure(|config| config.redirect_tag = ADMITTED_TAG);
        let context = Context { priority: taken.directive.0, ..Context::default() };
        let outcome = self.run_with(Hook::In(UPLINK), packet, context);
        self.configure(|config| config.redirect_tag = usual);
        outcome
    }

    /// The stack sends out a packet that came by the uplink.
    #[track_caller]
    pub fn run_forwarded(&mut self, exit: Device, packet: &[u8], Directive(priority): Directive) -> Outcome {
        self.run_with(Hook::Out(exit), packet, Context { priority, came_by: Some(UPLINK), ..Context::default() })
    }
}
