//! One monitor's ring of events.

use std::{
    fs::{self, File, TryLockError},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, poll};
use shunt_common::{
    node::control,
    report::{Event, MONITORS, monitor_lease, monitor_losses},
    time,
};

use crate::datapath::{Maps, kernel::bpf::Map};

/// The programs report for this long after each renewal, so a monitor that is killed soon costs nothing.
const LEASE: time::Ticks = time::seconds(5);
const RENEWAL: Duration = Duration::from_secs(1);
const POLL_MILLIS: u16 = 50;
/// Between two looks at the clock.
const BATCH: usize = 2048;

/// The programs' events, for as long as this lives.
pub struct Events<'a> {
    maps: &'a Maps,
    monitors: Map<u32, u32>,
    /// Which of the rings is this one's.
    index: u32,
    ring: RingBuf<MapData>,
    renewed: Instant,
    losses: u32,
    unreported: u32,
    _only_reader: File,
}

impl<'a> Events<'a> {
    pub fn subscribe(maps: &'a Maps) -> Result<Self> {
        let (index, lock) = claim_ring(maps)?;
        let (monitors, mut ring) = (Map::open(&maps.folder().join("monitors"))?, maps.ring(&format!("events{index}"))?);
        // What an earlier monitor left unread.
        monitors.put(&monitor_lease(index), &0)?;
        while ring.next().is_some() {}
        let losses = monitors.get(&monitor_losses(index))?.unwrap_or(0);
        let mut events =
            Self { maps, monitors, index, ring, renewed: Instant::now(), losses, unreported: 0, _only_reader: lock };
        events.renew()?;
        Ok(events)
    }

    fn renew(&mut self) -> Result<()> {
        ensure!(self.maps.folder().exists(), "the datapath has been removed");
        self.renewed = Instant::now();
        self.monitors.lease(monitor_lease(self.index), LEASE)?;
        self.maps.control.lease(control::MONITOR_UNTIL, LEASE)?;
        let losses = self.monitors.get(&monitor_losses(self.index))?.unwrap_or(0);
        self.unreported += losses.wrapping_sub(std::mem::replace(&mut self.losses, losses));
        Ok(())
    }

    /// How many events have found the ring full, since the last call.
    pub fn take_losses(&mut self) -> u32 {
        std::mem::take(&mut self.unreported)
    }

    /// Waits a moment at most, and may return nothing.
    pub fn next_batch(&mut self) -> Result<Vec<Event>> {
        if self.renewed.elapsed() >= RENEWAL {
            self.renew()?;
        }
        let _ = poll(&mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)], POLL_MILLIS);
        let read = || self.ring.next().map(|bytes| bytemuck::try_pod_read_unaligned(&bytes).ok());
        Ok(std::iter::from_fn(read).take(BATCH).flatten().collect())
    }
}

impl Drop for Events<'_> {
    fn drop(&mut self) {
        let _ = self.monitors.put(&monitor_lease(self.index), &0);
    }
}

/// A pin cannot be locked, so each ring has an empty folder that can.
fn claim_ring(maps: &Maps) -> Result<(u32, File)> {
    for index in 0..MONITORS {
        let folder = maps.folder().join(format!("events{index}_reader"));
        fs::create_dir_all(&folder)?;
        let lock = File::open(folder)?;
        match lock.try_lock() {
            Ok(()) => return Ok((index, lock)),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the events"),
        }
    }
    bail!("{MONITORS} monitors are running on this node, which is the limit: stop one first")
}
