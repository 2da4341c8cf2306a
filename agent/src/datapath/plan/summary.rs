//! What the programs need to know of all frontends together, to let other people's packets go with no lookup.

use shunt_common::{
    node::{PortFilter, PortRange},
    service::{Frontend, FrontendKey, FrontendKind},
    wire::Proto,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub node_ports: PortRange,
    pub udp_ports: PortFilter,
    pub adopts_flows: bool,
}

impl Default for Summary {
    fn default() -> Self {
        Self { node_ports: PortRange::EMPTY, udp_ports: PortFilter::EMPTY, adopts_flows: false }
    }
}

impl Summary {
    pub(super) fn widen(&mut self, key: &FrontendKey, frontend: &Frontend) {
        if frontend.kind == FrontendKind::NODE_PORT {
            self.node_ports = self.node_ports.hull(PortRange { first: key.port.number(), last: key.port.number() });
        } else if key.proto == Proto::UDP {
            self.udp_ports.insert(key.port);
        }
        self.adopts_flows |= frontend.adopts_flows();
    }
}
