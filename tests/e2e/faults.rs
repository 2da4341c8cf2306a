//! The seeded fault test: churn, agent kills and API restarts under traffic on every path.
//!
//! `LAB_SEED` decides what happens, and `LAB_SOAK_SECONDS` for how long. `cargo xtask soak` sets both.

use std::{
    fs::File,
    io::{self, Write},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use shunt_lab::*;

use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(churn_and_crashes_lose_no_connection).also_direct().shunt_only()]
}

const ALGORITHMS: [&str; 4] = ["random", "maglev", "round-robin", "source-hash"];
/// Services that always have a backend. The last is the one that uses DSR.
const STEADY: usize = 3;
/// Services that are also emptied, deleted and created again.
const FLEETING: usize = 3;

/// The name under which backends answer for Service number `index`, on a port that is that Service's alone.
fn tenant(index: usize) -> (String, u16) {
    (format!("tenant-{index}"), 9000 + index as u16)
}

struct Storm<'a> {
    lab: &'a Lab,
    rng: Rng,
    hosts: [&'a Host; 6],
    services: &'a [Service<'a>],
}

impl Storm<'_> {
    /// Endpoints in any condition, of which at least one serves.
    fn endpoints(&mut self) -> Vec<Endpoint> {
        self.rng.shuffle(&mut self.hosts);
        let count = self.rng.usize(1..=self.hosts.len());
        let condition = |(index, host): (usize, &&Host)| match self.rng.u8(..8) {
            0 => host.endpoint().terminating(),
            1 if index > 0 => host.endpoint().unready(),
            _ => host.endpoint(),
        };
        self.hosts[..count].iter().enumerate().map(condition).collect()
    }

    /// Does one thing at random, and says what.
    fn strike(&mut self) -> String {
        let (index, algorithm) = (self.rng.usize(..STEADY + FLEETING), self.rng.choice(ALGORITHMS).unwrap());
        let (service, agent) = (&self.services[index], self.rng.choice(&self.lab.proxies).unwrap());
        match self.rng.u8(..100) {
            0..3 => {
                agent.kill();
                return format!("killed the agent on {}", agent.host().name);
            }
            3..12 if !agent.is_running() => {
                agent.spawn();
                return format!("started the agent on {}", agent.host().name);
            }
            12..22 => service.submit(|draft| draft.annotate("algorithm", algorithm)),
            22..30 => service.submit(|draft| draft.affinity(1 + u32::from(self.rng.bool()) * 600)),
            30..38 => {
                service.submit(|draft| draft.spec("sessionAffinity", "None").spec("sessionAffinityConfig", Value::Null))
            }
            38..50 if index >= STEADY => service.delete(),
            50..55 if index >= STEADY => service.submit(|draft| draft.backends(&[])),
            // A node decapsulates only for backends that it knows, so DSR cannot reach one that is new to a dead agent.
            _ if index == STEADY - 1 => service.submit(|draft| draft.annotate("algorithm", algorithm)),
            _ => service.submit(|draft| draft.endpoints(self.endpoints())),
        }
        format!("changed {}", service.name)
    }
}

fn from_its_own_pod(index: usize, dial: Dial, reply: Reply) -> io::Result<()> {
    match reply.backend == tenant(index).0 {
        true => Ok(()),
        false => Err(io::Error::other(format!("{dial} reached another Service's pod: {reply:?}"))),
    }
}

fn steady_probe(index: usize, dial: Dial<'_>) -> Probe<'_> {
    let datagrams =
        [dial.patience(Duration::from_secs(2)).udp(), dial.patience(Duration::from_secs(2)).connected_udp()];
    Box::new(move || {
        let stream = dial.try_tcp_with_no_loss()?;
        from_its_own_pod(index, dial, stream.reply.clone())?;
        stream.abort();
        // An answer is lost if its backend is removed while it is on its way, as under kube-proxy.
        let insist = |flow: &UdpFlow| flow.try_ask().or_else(|_| flow.try_ask()).or_else(|_| flow.try_ask());
        datagrams.iter().try_for_each(|flow| from_its_own_pod(index, dial, insist(flow)?))
    })
}

/// Its Service may be gone or empty. But a connection that is made must work, and reach that Service's pod.
fn fleeting_probe<'a>(index: usize, dial: Dial<'a>, answers: &'a AtomicUsize) -> Probe<'a> {
    Box::new(move || {
        let socket = dial.socket(socket2::Type::STREAM)?;
        if socket.connect_timeout(&dial.to.into(), Duration::from_millis(3)).is_err() {
            return Ok(());
        }
        let stream = dial.greet(socket)?;
        from_its_own_pod(index, dial, stream.reply.clone())?;
        stream.abort();
        answers.fetch_add(1, Ordering::Relaxed);
        Ok(())
    })
}

fn churn_and_crashes_lose_no_connection(lab: &Lab) {
    let (seed, duration) = (setting("LAB_SEED", 1), Duration::from_secs(setting("LAB_SOAK_SECONDS", 10)));
    let hosts = [&lab.a1, &lab.a2, &lab.b2, &lab.a3, &lab.n1, &lab.n2];
    let tenants = || (0..STEADY + FLEETING).map(tenant);
    let _servers: Vec<_> = tenants().flat_map(|(name, port)| hosts.map(|host| host.serve_as(&name, port))).collect();
    let draft = |(_, port)| lab.service(&[&lab.a1, &lab.a2, &lab.n2]).target_port(port).load_balancer(&lab.n1);
    let services: Vec<_> = tenants().map(|tenant| draft(tenant).create()).collect();
    services[STEADY - 1].change(|draft| draft.annotate("forwarding", "dsr"));
    for family in FAMILIES {
        (0..20).for_each(|_| wait_for_dsr(lab.outside.dial(services[STEADY - 1].load_balancer(family))));
    }

    let paths = |index: usize| every_path(lab, &services[index]).into_iter().map(move |dial| (index, dial));
    let lasting: Vec<_> = (0..STEADY + FLEETING).flat_map(paths).map(|(_, dial)| dial.tcp()).collect();
    let answers = AtomicUsize::new(0);
    let probes = (0..STEADY + FLEETING).flat_map(paths).map(|(index, dial)| match index < STEADY {
        true => steady_probe(index, dial),
        false => fleeting_probe(index, dial, &answers),
    });
    let mut probes: Vec<_> = probes.chain(lasting.iter().map(Stream::probe)).collect();

    let mut storm = Storm { lab, rng: Rng::with_seed(seed), hosts, services: &services };
    // A failure shows the end of this log beside the agents'.
    let mut diary = File::options().create(true).append(true).open(lab_dir().join("logs/faults.log")).unwrap();
    let began = Instant::now();
    // Short bouts let a long soak stop soon after its first failure.
    for bout in (0..).take_while(|&bout| bout < 3 || began.elapsed() < duration) {
        without_a_failure(probes.iter_mut().map(|probe| Box::new(probe) as Probe).collect(), || {
            if bout % 40 == 1 {
                writeln!(diary, "seed {seed}, bout {bout}: restarting the API server").unwrap();
                lab.api().stop();
                lab.proxy(&lab.n1).spawn();
                lab.api().start();
            }
            for _ in 0..50 {
                writeln!(diary, "seed {seed}, bout {bout}: {}", storm.strike()).unwrap();
                thread::sleep(Duration::from_millis(storm.rng.u64(..40)));
            }
        });
    }
    without_a_failure(probes, || {
        lab.proxies.iter().filter(|agent| !agent.is_running()).for_each(Proxy::spawn);
        lab.proxies.iter().for_each(Proxy::wait_ready);
        lab.settle();
    });
    let answers = answers.load(Ordering::Relaxed);
    assert!(answers > 100, "the fleeting Services answered only {answers} times");

    for (node, agent) in lab.nodes().into_iter().zip(&lab.proxies) {
        let weathered = pins::programmed(node, agent);
        agent.remove();
        agent.restart();
        assert_eq!(weathered, pins::programmed(node, agent), "{}'s maps differ from a fresh sync", node.name);
    }
}
