//! What a download from a2 costs n1, where it enters the cluster.
//!
//! A packet usually crosses the whole lab inside its sender's system call. With threaded NAPI at both ends of n1's
//! uplink, one kernel thread does n1's share and hands the packet on, so that thread's time is n1's.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufReader, Write},
    net::SocketAddr,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use shunt_lab::{socket2::Type, *};

use crate::{
    exchange::{self, Server, patient_socket},
    labs::Labs,
    options::{Contender, Part},
    report::Measure,
    report::field,
    run::Run,
    usage,
};

const MEASURES: [Measure; 4] = [
    Measure::new("entry_cpu", "The entry node's CPU for each GiB", "ms"),
    Measure::new("entry_packets", "Packets into the entry node for each GiB", ""),
    Measure::new("entry_bytes", "Bytes into the entry node for each GiB", "MiB"),
    Measure::new("throughput", "The download's speed", "MiB/s"),
];
const MIB: usize = 1 << 20;

pub fn measure(run: &Run, labs: &mut Labs, outer_proc: &File) {
    let variants = run.options.contenders().flat_map(|contender| match contender {
        Contender::Shunt => vec![
            ("shunt SNAT", contender.spec(), false),
            ("shunt DSR", contender.spec().flags("--forwarding dsr"), true),
        ],
        _ => vec![(contender.name(), contender.spec(), false)],
    });
    for (subject, spec, is_dsr) in variants {
        run.attempt(&format!("download, {subject}"), || {
            let column = run.column(Part::Download, subject, None);
            column.doing("starting");
            let lab = labs.fresh(Wiring::ROUTED.offloaded());
            let entry = Entry::new(lab, &Path::new("/proc/self/fd").join(outer_proc.as_raw_fd().to_string()));
            let server = Server::new(&lab.a2);
            let service = lab.service(&[&lab.a2]).only(V4).protocols(&["TCP"]).target_port(exchange::PORT);
            let frontend = service.load_balancer(&lab.n1).submit().load_balancer(V4);
            let _proxies = [&lab.n1, &lab.n2].map(|node| lab.start(node, &spec));
            // Only with DSR does the backend see the client's own address.
            let seen = if is_dsr { lab.outside.ip(V4) } else { lab.n1.ip(V4) };
            wait_for(&format!("the backend to see {seen}"), || match download(lab, frontend, &server, 1) {
                Ok(client) if client.ip() == seen => Ok(()),
                other => Err(other),
            });
            usage::wait_for_quiet();

            let mebibytes = run.options.download_mib;
            let samples = column.sample("downloading", run.options.repeats, |_| {
                let (before, began) = (entry.totals(), Instant::now());
                assert_eq!(download(lab, frontend, &server, mebibytes).expect("a download").ip(), seen);
                let (took, after) = (began.elapsed(), entry.totals());
                let packets = after.packets - before.packets;
                let missed = packets.saturating_sub(after.packets_in_thread - before.packets_in_thread);
                assert!(missed <= packets / 100, "{missed} of n1's {packets} packets did not pass its NAPI thread");
                let gibibytes = mebibytes as f64 / 1024.0;
                [
                    (after.cpu - before.cpu).as_secs_f64() * 1e3 / gibibytes,
                    packets as f64 / gibibytes,
                    (after.bytes - before.bytes) as f64 / MIB as f64 / gibibytes,
                    mebibytes as f64 / took.as_secs_f64(),
                ]
            });
            for (index, measure) in MEASURES.into_iter().enumerate() {
                column.record(measure, samples.iter().map(|sample| sample[index]));
            }
        });
    }
}

/// Returns the client's address as the backend saw it.
fn download(lab: &Lab, frontend: SocketAddr, server: &Server, mebibytes: usize) -> io::Result<SocketAddr> {
    let client = patient_socket(&lab.outside, Type::STREAM)?;
    client.connect(&frontend.into())?;
    let (mut accepted, seen) = server.listener.accept()?;
    let received = thread::scope(|scope| {
        let chunk = vec![0; MIB];
        // If this fails, the download ends short.
        scope.spawn(move || (0..mebibytes).try_for_each(|_| accepted.write_all(&chunk)));
        io::copy(&mut BufReader::with_capacity(MIB, client), &mut io::sink())
    })?;
    match seen.as_socket() {
        Some(seen) if received == (mebibytes * MIB) as u64 => Ok(seen),
        _ => Err(io::Error::other(format!("the download ended after {received} bytes"))),
    }
}

struct Entry<'a> {
    node: &'a Host,
    /// The folders in /proc of the threads that receive on the node's uplink.
    threads: Vec<PathBuf>,
}

struct Totals {
    cpu: Duration,
    packets: u64,
    packets_in_thread: u64,
    bytes: u64,
}

impl<'a> Entry<'a> {
    fn new(lab: &'a Lab, outer_proc: &Path) -> Self {
        let napi_threads = || -> BTreeSet<PathBuf> {
            let is_napi =
                |task: &PathBuf| fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("napi/eth0-"));
            fs::read_dir(outer_proc).unwrap().flatten().map(|entry| entry.path()).filter(is_napi).collect()
        };
        let others = napi_threads();
        for (host, device) in [(&*lab.n1, "eth0"), (&lab.router, &*lab.n1.peer_device)] {
            // A veth uses NAPI only with GRO on, and only for packets from a peer that has TSO off.
            let script = format!("ethtool -K {device} gro on tso off; echo 1 > /sys/class/net/{device}/threaded");
            Ran::of(host.command("sh").args(["-ec", &script])).success();
        }
        let threads: Vec<_> = napi_threads().difference(&others).cloned().collect();
        assert!(!threads.is_empty(), "/proc does not show n1's NAPI thread: run this outside any container");
        Self { node: &lab.n1, threads }
    }

    fn totals(&self) -> Totals {
        let on_cpu = |thread: &PathBuf| {
            let stat = fs::read_to_string(thread.join("schedstat")).expect("the NAPI thread's schedstat");
            Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())
        };
        let link = self.node.try_run("ip -json -stats link show eth0").json();
        let received = |what: &str| link[0]["stats64"]["rx"][what].as_u64().expect("the uplink's counters");
        // veth counts all that its NAPI handles under this name, with or without XDP.
        let queues = self.node.run("ethtool -S eth0");
        let in_thread = field(&queues, "rx_queue_0_xdp_packets").and_then(|count| count.parse().ok());
        Totals {
            cpu: self.threads.iter().map(on_cpu).sum(),
            packets: received("packets"),
            packets_in_thread: in_thread.expect("the uplink's queue counters"),
            bytes: received("bytes"),
        }
    }
}
