//! Which source ports SNAT tries, and in what order.
//!
//! It prefers the ports that the node gives to no socket. A backend that needs more also gets the ephemeral ones.

use bytemuck::{Pod, Zeroable};

use crate::{
    addr::{AddrPort, Port},
    conntrack::Settings,
    hash,
    node::{Config, PortRange},
    time::{self, Ticks, seconds},
};

pub const FIRST_PORT: u16 = 1024;
const ALL_PORTS: u32 = 0x1_0000 - FIRST_PORT as u32;
pub const DEFAULT_NODE_PORTS: PortRange = PortRange { first: 30_000, last: 32_767 };
/// The backend's node remembers a closed connection for this long, and the backend for half of it.
const SHORTEST_LAP: Ticks = seconds(120);

/// Backends share this many cursors, by their hash.
pub const CURSORS: u32 = 4096;

/// Takes a backend's TCP ports in turn, so that the next is always the one used longest ago. That holds even where
/// conntrack had no room to remember the closed flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Cursor {
    pub position: u32,
    pub lap_began_at: Ticks,
}

#[inline(always)]
pub const fn backend_hash(backend: &AddrPort, settings: &Settings) -> u32 {
    hash::endpoint(&backend.addr, backend.port, settings.secret as u64)
}

impl Cursor {
    /// A lap goes on into the reserved ports only while it is too soon to begin again.
    #[inline(always)]
    pub fn next(&mut self, config: &Config, stride: u32, backend_hash: u32, now: Ticks) -> Port {
        let preferred = preferred_count(config);
        let mut position = self.position;
        let may_restart = position >= preferred && time::since(self.lap_began_at, now) >= SHORTEST_LAP;
        if position == 0 || position >= ALL_PORTS || may_restart {
            (position, self.lap_began_at) = (0, now);
        }
        self.position = position + 1;
        let shuffled = u64::from(position) * u64::from(stride) + u64::from(backend_hash);
        let within = |count: u32| shuffled.checked_rem(count.into()).unwrap_or(0) as u32;
        if position < preferred {
            nth_preferred(config, within(preferred))
        } else {
            Port::new(config.reserved_ports.first.wrapping_add(within(config.reserved_ports.count()) as u16))
        }
    }
}

#[inline(always)]
const fn preferred_count(config: &Config) -> u32 {
    ALL_PORTS.wrapping_sub(config.reserved_ports.count())
}

#[inline(always)]
const fn nth_preferred(config: &Config, nth: u32) -> Port {
    let (port, reserved) = ((FIRST_PORT as u32).wrapping_add(nth), config.reserved_ports);
    Port::new(if port >= reserved.first as u32 { port.wrapping_add(reserved.count()) } else { port } as u16)
}

#[inline(always)]
const fn scale(random: u32, count: u32) -> u32 {
    ((random as u64 * count as u64) >> 32) as u32
}

#[inline(always)]
pub const fn random_preferred(config: &Config, random: u32) -> Port {
    nth_preferred(config, scale(random, preferred_count(config)))
}

#[inline(always)]
pub const fn random_any(random: u32) -> Port {
    Port::new(FIRST_PORT.wrapping_add(scale(random, ALL_PORTS) as u16))
}

/// A NodePort or the DSR port would take a flow's late replies for requests.
#[inline(always)]
pub const fn is_usable(config: &Config, port: Port) -> bool {
    let is_node_port = config.node_ports.contains(port) || DEFAULT_NODE_PORTS.contains(port);
    port.0 != config.dsr_port.0 && !(is_node_port && config.reserved_ports.contains(port))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREFERRED: usize = 33_512;

    fn config() -> Config {
        Config { reserved_ports: PortRange { first: 30_000, last: 60_999 }, ..Config::zeroed() }
    }

    fn is_preferred(port: usize) -> bool {
        matches!(port, 1024..30_000 | 61_000..)
    }

    /// The shortest time after which a port came round again, and the ports that were used.
    fn run(rate: u32, began_at: Ticks) -> (Ticks, Vec<bool>) {
        let (mut cursor, mut last_used, mut shortest) = (Cursor::default(), vec![None; 1 << 16], Ticks::MAX);
        for flow in 0..200_000_u64 {
            let now = began_at.wrapping_add(time::from_nanos(flow * 1_000_000_000 / u64::from(rate)));
            let port = core::iter::repeat_with(|| cursor.next(&config(), 65_537, 12_345, now))
                .find(|&port| is_usable(&config(), port))
                .unwrap();
            if let Some(then) = last_used[usize::from(port.number())].replace(now) {
                shortest = shortest.min(time::since(then, now));
            }
        }
        (shortest, last_used.iter().map(Option::is_some).collect())
    }

    #[test]
    fn a_slow_backend_gets_only_preferred_ports() {
        let (shortest, used) = run(200, 7);
        assert!(shortest >= seconds(PREFERRED as u32 / 200));
        assert!((0..1 << 16).all(|port| used[port] == is_preferred(port)));
    }

    #[test]
    fn no_port_comes_round_within_time_wait_at_a_thousand_a_second() {
        for began_at in [7, u32::MAX - seconds(100)] {
            for rate in [300, 600, 1000] {
                assert!(run(rate, began_at).0 > seconds(61), "{rate} a second");
            }
        }
        let used = run(1000, 7).1;
        assert!((0..1 << 16).all(|port| used[port] == (port >= 1024 && !(30_000..32_768).contains(&port))));
    }

    #[test]
    fn random_ports_cover_exactly_their_range() {
        let (mut preferred, mut any) = ([false; 1 << 16], [false; 1 << 16]);
        for random in (0..=u32::MAX).step_by(1 << 15) {
            preferred[usize::from(random_preferred(&config(), random).number())] = true;
            any[usize::from(random_any(random).number())] = true;
        }
        assert!((0..1 << 16).all(|port| (preferred[port], any[port]) == (is_preferred(port), port >= 1024)));
    }
}
