//! Somebody else's BPF program, which counts how often it runs.

use std::{
    fs, io,
    net::IpAddr,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::PathBuf,
};

use shunt_lab::*;

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP_ELEM: i32 = 1;
const PROG_LOAD: i32 = 5;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const LINK_CREATE: i32 = 28;

const MAP_TYPE_ARRAY: u64 = 2;
const PROG_TYPE_SCHED_CLS: u64 = 3;
const PROG_TYPE_CGROUP_SOCK_ADDR: u64 = 18;
const CGROUP_INET4_CONNECT: u64 = 10;

pub struct ForeignProgram {
    counter: OwnedFd,
    pin: PathBuf,
    _attached: Undo,
}

impl ForeignProgram {
    /// A TC filter that lets every packet pass, and ends the chain as most do.
    pub fn on_device(node: &Node, device: &str, direction: &str) -> Self {
        Self::as_filter(node, device, direction, load(node, PROG_TYPE_SCHED_CLS, 0, &returning(0)))
    }

    /// A TC filter that drops each IPv4 packet that does not have `peer` at `offset`.
    pub fn admitting_only(node: &Node, device: &str, direction: &str, offset: i32, peer: IpAddr) -> Self {
        const ETH_P_IP: i32 = 0x0800;
        const TC_ACT_SHOT: i32 = 2;
        let IpAddr::V4(peer) = peer else { unreachable!() };
        let skip = |count: u64, instruction: u64| instruction | count << 16;
        let tests = [
            instruction(0x28, 0, 0, 12),                                    // r0 = the frame's type
            skip(4, instruction(0x55, 0, 0, ETH_P_IP)),                     // if r0 != IPv4, accept
            instruction(0x20, 0, 0, offset),                                // r0 = the word at `offset`
            skip(2, instruction(0x16, 0, 0, peer.to_bits().cast_signed())), // if w0 == peer, accept
        ];
        let code = [&tests[..], &returning(TC_ACT_SHOT), &returning(0)].concat();
        Self::as_filter(node, device, direction, load(node, PROG_TYPE_SCHED_CLS, 0, &code))
    }

    fn as_filter(node: &Node, device: &str, direction: &str, (counter, pin): (OwnedFd, PathBuf)) -> Self {
        let attach = format!(
            "tc qdisc replace dev {device} clsact; tc filter add dev {device} {direction} pref 100 bpf da pinned {}",
            pin.display()
        );
        let detach = format!("tc filter del dev {device} {direction} pref 100");
        Self { counter, pin, _attached: node.temporarily(&attach, &detach) }
    }

    /// The same at ingress, ahead of shunt's program: by TCX if the kernel has it, or else as the newest filter.
    pub fn first_on_device(node: &Node, device: &str) -> Self {
        const TCX_INGRESS: u64 = 46;
        const BEFORE: u64 = 1 << 3;
        let (counter, pin) = load(node, PROG_TYPE_SCHED_CLS, 0, &returning(0));
        if node.run(&format!("tc filter show dev {device} ingress")).contains("shunt:") {
            let filter = format!("dev {device} ingress pref 1 handle 7 bpf");
            let (add, delete) =
                (format!("tc filter add {filter} da pinned {}", pin.display()), format!("tc filter del {filter}"));
            return Self { counter, pin, _attached: node.temporarily(&add, &delete) };
        }
        let (path, link_pin) = (format!("{}\0", pin.display()), format!("{}-link", pin.display()));
        node.enter(|| {
            let ifindex = nix::net::if_::if_nametoindex(device).unwrap();
            let program = bpf(OBJ_GET, &[path.as_ptr() as u64]);
            let link = bpf(LINK_CREATE, &[pair(program as u64, ifindex.into()), pair(TCX_INGRESS, BEFORE)]);
            bpf(OBJ_PIN, &[format!("{link_pin}\0").as_ptr() as u64, link as u64]);
            // SAFETY: both descriptors are new, and nothing else holds them.
            drop([program, link].map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        });
        Self { counter, pin, _attached: node.temporarily("true", &format!("bpftool link detach pinned {link_pin}")) }
    }

    /// A connect hook on the node's cgroup that allows everything.
    pub fn on_cgroup(node: &Node) -> Self {
        let (counter, pin) = load(node, PROG_TYPE_CGROUP_SOCK_ADDR, CGROUP_INET4_CONNECT, &returning(1));
        let hook = format!("{} connect4 pinned {}", node.cgroup_root().display(), pin.display());
        let (attach, detach) = (format!("bpftool cgroup attach {hook} multi"), format!("bpftool cgroup detach {hook}"));
        Self { counter, pin, _attached: node.temporarily(&attach, &detach) }
    }

    fn runs(&self) -> u64 {
        let (key, mut value) = (0u32, 0u64);
        bpf(MAP_LOOKUP_ELEM, &[self.counter.as_raw_fd() as u64, &raw const key as u64, &raw mut value as u64]);
        value
    }

    /// Asserts that `traffic` makes the program run at least this often.
    #[track_caller]
    pub fn assert_sees(&self, least: u64, traffic: impl FnOnce()) {
        let before = self.runs();
        traffic();
        let runs = self.runs() - before;
        assert!(runs >= least, "the program at {} ran {runs} times, not {least}", self.pin.display());
        assert!(fs::exists(&self.pin).unwrap(), "its pin has gone");
    }
}

fn instruction(code: u64, target: u64, source: u64, immediate: i32) -> u64 {
    pair(code | target << 8 | source << 12, u64::from(immediate.cast_unsigned()))
}

fn returning(verdict: i32) -> [u64; 2] {
    [instruction(0xb7, 0, 0, verdict), instruction(0x95, 0, 0, 0)]
}

/// Loads `counter += 1`, then `body`, and pins it beside shunt's state.
fn load(node: &Node, kind: u64, attach_type: u64, body: &[u64]) -> (OwnedFd, PathBuf) {
    // SAFETY: both commands return a new descriptor.
    let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
    let counter = own(bpf(MAP_CREATE, &[pair(MAP_TYPE_ARRAY, 4), pair(8, 1)]));
    let count = [
        instruction(0xbf, 6, 1, 0),                   // r6 = the context
        instruction(0x18, 1, 2, counter.as_raw_fd()), // r1 = the address of the map's value
        0,
        instruction(0xb7, 2, 0, 1), // r2 = 1
        instruction(0xdb, 1, 2, 0), // lock *r1 += r2
    ];
    let code = [&count, body].concat();
    let mut request = [0; 9];
    request[..3].copy_from_slice(&[pair(kind, code.len() as u64), code.as_ptr() as u64, c"MIT".as_ptr() as u64]);
    request[8] = pair(0, attach_type);
    let program = own(bpf(PROG_LOAD, &request));

    let pin = node.bpf_root().join(format!("foreign-{}", fastrand::u32(..)));
    let path = format!("{}\0", pin.display());
    bpf(OBJ_PIN, &[path.as_ptr() as u64, program.as_raw_fd() as u64]);
    (counter, pin)
}

/// Two 32-bit fields of `bpf_attr`, on a little-endian machine.
fn pair(first: u64, second: u64) -> u64 {
    first | second << 32
}

#[track_caller]
fn bpf(command: i32, attributes: &[u64]) -> i32 {
    // SAFETY: every pointer among the attributes is to memory that the caller keeps alive for the call.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    assert!(result >= 0, "bpf command {command}: {}", io::Error::last_os_error());
    result as i32
}
