//! Everything that the agent runs with.

use super::host::Host;
use crate::{datapath, health, pool};

pub struct Settings {
    pub source: shunt_services::Source,
    pub view: shunt_services::Options,
    pub datapath: datapath::Options,
    pub health: health::Options,
    pub host: Host,
    pub pool: Option<pool::Options>,
}
