//! `BPF_PROG_TEST_RUN`, with the packet's metadata going in and coming out.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use shunt::datapath::kernel::bpf::Program;
use shunt_common::netfilter::Directive;

use super::{Device, Outcome, Verdict};

/// Gives the packet a NIC's sum of its bytes, and fails the run if that is wrong afterwards.
pub const CHECKSUM_COMPLETE: u32 = 1 << 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    In(Device),
    Out(Device),
    /// XDP.
    Driver(Device),
}

impl Hook {
    pub fn program(self) -> Program {
        match self {
            Self::In(_) => Program::Ingress,
            Self::Out(_) => Program::Egress,
            Self::Driver(_) => Program::Xdp,
        }
    }

    pub fn device(self) -> Device {
        let (Self::In(device) | Self::Out(device) | Self::Driver(device)) = self;
        device
    }

    /// An IP packet, as this hook would get it.
    pub fn frame(self, is_v4: bool, packet: &[u8]) -> Vec<u8> {
        let (own, other) = (self.device().mac(), self.device().neighbour_mac());
        let macs = if matches!(self, Self::Out(_)) { [other, own] } else { [own, other] };
        [macs.as_flattened(), if is_v4 { &[0x08, 0x00] } else { &[0x86, 0xdd] }, packet].concat()
    }
}

/// What a test run takes from `struct __sk_buff`, besides the device.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub priority: u32,
    /// The device that a forwarded packet came by.
    pub came_by: Option<Device>,
    pub head_len: u32,
    pub gso_size: u32,
}

/// The start of the `test` member of `union bpf_attr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    program: u32,
    verdict: i32,
    data_len: [u32; 2],
    data: [u64; 2],
    repeat: u32,
    nanos: u32,
    context_len: [u32; 2],
    context: [u64; 2],
    flags: u32,
    cpu: u32,
}

/// The outcome has no reasons, which only the node's counters show.
pub fn test_run(code: BorrowedFd, hook: Hook, frame: &[u8], context: Context, flags: u32) -> io::Result<Outcome> {
    const BPF_PROG_TEST_RUN: libc::c_int = 10;
    const PRIORITY: usize = 8;
    let (ifindex, is_xdp) = (hook.device().0.into(), hook.program() == Program::Xdp);
    let mut words = vec![0; 45];
    (words[PRIORITY], words[9], words[10]) = (context.priority, context.came_by.map_or(0, |by| by.0.into()), ifindex);
    (words[20], words[44]) = (context.head_len, context.gso_size);
    if is_xdp {
        // `struct xdp_md`.
        words = vec![0, frame.len() as u32, 0, ifindex, 0, 0];
    }
    let (mut packet, mut after) = (vec![0_u8; frame.len() + 256], [0_u32; 128]);
    let mut attributes = Attributes {
        program: code.as_raw_fd().cast_unsigned(),
        data_len: [frame.len() as u32, packet.len() as u32],
        data: [frame.as_ptr() as u64, packet.as_mut_ptr() as u64],
        repeat: 1,
        context_len: [size_of_val(&words[..]) as u32, size_of_val(&after) as u32],
        context: [words.as_ptr() as u64, after.as_mut_ptr() as u64],
        flags,
        ..Attributes::default()
    };
    // SAFETY: every buffer comes with its length, and outlives the call.
    if unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut attributes, size_of::<Attributes>()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    packet.truncate(attributes.data_len[1] as usize);
    let verdict = match (is_xdp, attributes.verdict) {
        (true, 2) | (false, -1 | 0) => Verdict::Pass,
        (true, 1) | (false, 2) => Verdict::Drop,
        (true, 3 | 4) | (false, 7) => Verdict::Redirect,
        (_, other) => panic!("the program returned {other}"),
    };
    Ok(Outcome {
        verdict,
        macs: [0, 6].map(|at| packet[at..at + 6].try_into().unwrap()),
        reasons: Vec::new(),
        directive: Directive(after[PRIORITY]),
        is_changed: packet != frame,
        packet: packet[14..].to_vec(),
        nanos: attributes.nanos,
    })
}

/// A test run happens on the caller's CPU.
pub fn pin_thread(cpu: usize) {
    let mut one_cpu = CpuSet::new();
    one_cpu.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(0), &one_cpu).unwrap();
}
