//! What people call a port id.

use anyhow::Result;
use shunt_common::service::{PortId, PortInfo};

use super::maps::Maps;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortName {
    /// `namespace/name`.
    pub service: String,
    pub port: String,
}

impl PortName {
    pub fn of(info: &PortInfo) -> Self {
        let text = String::from_utf8_lossy(&info.name);
        let text = text.trim_end_matches('\0');
        let (service, port) = text.rsplit_once(':').unwrap_or((text, ""));
        Self { service: service.into(), port: port.into() }
    }

    pub fn find(maps: &Maps, id: PortId) -> Result<Option<Self>> {
        Ok(maps.services.ports.get(&id)?.as_ref().map(Self::of))
    }
}
