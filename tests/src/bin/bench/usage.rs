//! What a process costs.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    thread,
    time::Duration,
};

use nix::{time::clock_getcpuclockid, unistd::Pid};
use shunt_lab::{Node, Proxy};

use crate::report::{Measure, field};

pub const PEAK_MEMORY: Measure = Measure::new("peak_resident", "Peak resident memory", "MiB");
pub const MAP_MEMORY: Measure = Measure::new("maps", "Memory of the BPF maps", "MiB");

/// The unit of times in /proc, on every architecture that shunt runs on.
const TICK: Duration = Duration::from_millis(10);

fn status_mib(proxy: &Proxy, name: &str) -> f64 {
    proxy.daemon().assert_running();
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.daemon().pid())).unwrap();
    field(&status, name).and_then(|size| size.strip_suffix(" kB")?.parse::<f64>().ok()).expect(name) / 1024.0
}

/// The heap and stacks. The rest of what is resident is the binary, which the kernel can drop and read again.
pub fn anonymous_mib(proxy: &Proxy) -> f64 {
    status_mib(proxy, "RssAnon")
}

pub fn peak_resident_mib(proxy: &Proxy) -> f64 {
    status_mib(proxy, "VmHWM")
}

/// What the kernel charges for the maps that the agent holds or has pinned.
pub fn maps_mib(proxy: &Proxy, node: &Node) -> f64 {
    let pins = open_pins(&node.bpf_root());
    let pinned = pins.iter().map(|pin| format!("/proc/self/fdinfo/{}", pin.as_raw_fd()).into());
    let held = fs::read_dir(format!("/proc/{}/fdinfo", proxy.daemon().pid())).unwrap().flatten();
    let id_and_size = |path| {
        let info = fs::read_to_string(path).ok()?;
        Some((field(&info, "map_id")?.to_owned(), field(&info, "memlock")?.parse::<f64>().ok()?))
    };
    let maps: BTreeMap<_, _> = held.map(|entry| entry.path()).chain(pinned).filter_map(id_and_size).collect();
    assert!(!maps.is_empty(), "the agent has no maps");
    maps.values().sum::<f64>() / f64::from(1 << 20)
}

fn open_pins(path: &Path) -> Vec<OwnedFd> {
    const BPF_OBJ_GET: libc::c_int = 7;
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flatten().flat_map(|entry| open_pins(&entry.path())).collect();
    }
    let name = CString::new(path.as_os_str().as_bytes()).unwrap();
    let attributes = [name.as_ptr() as u64, 0];
    // SAFETY: the attributes are a pointer to a live C string and no flags, and the kernel only reads them.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, BPF_OBJ_GET, attributes.as_ptr(), size_of_val(&attributes)) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as i32) }).into_iter().collect()
}

/// The CPU time of a process, with that of the programs it has run. `None` if it has ended.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let own = clock_getcpuclockid(Pid::from_raw(pid as i32)).ok()?.now().ok()?;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let cutime_and_cstime = stat.rsplit_once(')')?.1.split_whitespace().skip(13).take(2);
    Some(Duration::from(own) + TICK * cutime_and_cstime.filter_map(|ticks| ticks.parse::<u32>().ok()).sum())
}

/// Waits a while for the lab's processes to rest: the API server works on for some time after many writes.
pub fn wait_for_quiet() {
    const WINDOW: Duration = Duration::from_millis(500);
    let total = || -> Duration {
        let processes = fs::read_dir("/proc").unwrap().flatten();
        processes.filter_map(|entry| cpu_time(entry.file_name().to_str()?.parse().ok()?)).sum()
    };
    for _ in 0..60 {
        let before = total();
        thread::sleep(WINDOW);
        if total().saturating_sub(before) < WINDOW / 5 {
            return;
        }
    }
}
