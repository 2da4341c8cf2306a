//! Two CPUs open, use and end the same flows at once.

use std::{
    net::SocketAddr,
    os::fd::BorrowedFd,
    sync::{
        Barrier,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    thread,
};

use fastrand::Rng;
use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use shunt::datapath::kernel::bpf::Program;
use shunt_services::{Protocol::Tcp, ServiceName};

use crate::{harness::*, *};

/// So few that the CPUs often meet in one, and that a removed entry's memory soon holds another.
const FLOWS: u16 = 4;

/// It shares no address and port with another, so any part of another's rewrite shows.
struct Flow {
    connection: Connection,
    /// The source port that the backend saw last.
    port: AtomicU16,
}

fn serve(node: &mut Node, index: u16, way: Way) -> Flow {
    let mut service = node.service_for(way, Tcp);
    service.name = ServiceName::new("test", &format!("web-{index}"));
    service.ports[0].frontends.iter_mut().for_each(|frontend| frontend.address.set_port(1000 + index));
    service.ports[0].endpoints[0].address.set_port(9000 + index);
    node.serve(&service);
    let client = nth_client(node.family, index.into());
    let (frontend, backend) = (node.at(LOAD_BALANCER, 1000 + index), service.ports[0].endpoints[0].address);
    let source = way.disguise.map_or(client, |host| node.at(host, 1));
    Flow {
        connection: Connection { way, protocol: Tcp, client, frontend, source, backend },
        port: source.port().into(),
    }
}

/// A connection's packets, in their order. The other CPU's make any order of them.
const STEPS: usize = 9;
const CLIENT_FIN: usize = 6;
const RESET: usize = 8;

/// Building and checking a packet take far longer than the programs do, and would keep the CPUs from meeting.
struct Prepared {
    port: u16,
    packet: Packet,
    hook: Hook,
    frame: Vec<u8>,
    checked: Vec<u8>,
    seen_port: Option<u16>,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Translated,
    /// A reply overtook the SYN-ACK, so the port counts as contested, and the RST went on with number zero.
    Renumbered,
    Dropped,
    /// Its flow was gone.
    Passed,
}

impl Flow {
    fn prepare(&self, step: usize, port: u16) -> Prepared {
        let flow = Connection { source: SocketAddr::new(self.connection.source.ip(), port), ..self.connection };
        let packet = match step {
            0 => Packet { transport: opening(Tcp), ..flow.request() },
            1 => flow.backend_segment(SYN | ACK, BACKEND_SEQ - 1),
            2 | 4 => flow.request(),
            3 | 5 => flow.reply(),
            CLIENT_FIN => flow.client_segment(FIN | ACK, CLIENT_SEQ),
            RESET => flow.client_segment(RST, CLIENT_SEQ),
            _ => flow.backend_segment(FIN | ACK, BACKEND_SEQ),
        };
        let hook = flow.translation(&packet).0.hooks[0];
        let frame = hook.frame(packet.src.is_ipv4(), &packet.bytes());
        Prepared { port, packet, hook, frame, checked: Vec::new(), seen_port: None, fate: Fate::Translated }
    }

    fn send(&self, program: BorrowedFd, step: usize, prepared: &mut Prepared) -> Fate {
        let (flow, port) = (&self.connection, self.port.load(Relaxed));
        let is_request = prepared.packet.src == flow.client;
        if !is_request && prepared.port != port {
            *prepared = self.prepare(step, port);
        }
        let Prepared { packet, hook, frame, checked, seen_port, fate, .. } = prepared;
        let outcome = test_run(program, *hook, frame, Context::default(), 0).unwrap();
        if outcome.verdict != Verdict::Redirect {
            assert!(!outcome.is_changed, "{packet:?} became {}", hex(&outcome.packet));
            return if outcome.verdict == Verdict::Drop { Fate::Dropped } else { Fate::Passed };
        }
        if outcome.packet != *checked {
            *seen_port = is_request.then(|| outcome.read().src.port());
            let is_renumbered = step == RESET && matches!(outcome.read().transport, Transport::Tcp { seq: 0, .. });
            *fate = if is_renumbered { Fate::Renumbered } else { Fate::Translated };
            let packet = if is_renumbered { &flow.client_segment(RST, 0) } else { &*packet };
            let expected = match *seen_port {
                Some(port) => packet.between(SocketAddr::new(flow.source.ip(), port), flow.backend),
                None => packet.between(flow.frontend, flow.client),
            };
            outcome.assert_is(Verdict::Redirect, &expected.after_hops(1).bytes());
            *checked = outcome.packet;
        }
        seen_port.inspect(|&port| self.port.store(port, Relaxed));
        *fate
    }
}

fn drive(program: BorrowedFd, flows: &[Flow], packets: usize, mut rng: Rng) -> Vec<Fate> {
    let prepare = |flow: &Flow| (0, std::array::from_fn::<_, STEPS, _>(|step| flow.prepare(step, 0)));
    let mut scripts: Vec<_> = flows.iter().map(prepare).collect();
    let send = |_| {
        let index = rng.usize(..flows.len());
        let (next, prepared) = &mut scripts[index];
        let step = *next;
        *next = match step {
            0..CLIENT_FIN if rng.u8(..3) == 0 => RESET,
            0..=CLIENT_FIN => step + 1,
            _ => 0,
        };
        flows[index].send(program, step, &mut prepared[step])
    };
    (0..packets).map(send).collect()
}

fn two_cpus() -> [usize; 2] {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap());
    [(); 2].map(|()| cpus.next().expect("this test needs two CPUs"))
}

fn assert_survives(node: &mut Node, ways: &[Way], packets: usize) {
    let flows: Vec<Flow> = (0..FLOWS).zip(ways.iter().cycle()).map(|(index, &way)| serve(node, index, way)).collect();
    let (node, start) = (&*node, Barrier::new(2));
    let reported = || node.counters().drops.iter().sum::<u64>() as usize;
    let reported_before = reported();
    let work = |cpu: usize| {
        pin_thread(cpu);
        start.wait();
        drive(node.programs.get(Program::Ingress).unwrap(), &flows, packets, Rng::with_seed(cpu as u64))
    };
    let fates = thread::scope(|scope| two_cpus().map(|cpu| scope.spawn(move || work(cpu))).map(|one| one.join()));
    let fates = fates.map(|fates| fates.expect("a CPU saw a wrong packet"));
    let count = |wanted| fates.each_ref().map(|fates| fates.iter().filter(|&&fate| fate == wanted).count());
    let translated = count(Fate::Translated);
    assert!(translated.iter().all(|&count| count > packets / 2), "{translated:?}");
    let unserved: usize = [Fate::Dropped, Fate::Renumbered].into_iter().flat_map(count).sum();
    assert_eq!(reported() - reported_before, unserved);

    node.assert_counts_are_right();
    let active: u32 = node.maps.health.entries().unwrap().iter().map(|(_, health)| health.load()).sum();
    assert_eq!(active as usize, node.table().iter().filter(|(_, entry)| entry.is_active()).count());
    // Every entry can still be found and removed.
    node.idle_for(25 * 3600);
    assert_eq!(node.table(), []);
}

#[test]
fn no_packet_gets_another_flows_rewrite_and_the_counts_stay_right() {
    each_family(|node| assert_survives(node, &[DIRECT], 200_000));
}

/// Each new port needs a new check, so these are fewer.
#[test]
fn the_same_holds_with_snat() {
    each_family(|node| assert_survives(node, &[SNAT, DIRECT], 30_000));
}
