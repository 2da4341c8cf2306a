//! The cluster as a whole.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::Type;

use crate::{
    Addresses, ApiServer, Backend, Draft, FAMILIES, Host, Node, PATIENCE, Proxy, ProxySpec, Source, Store, Wiring,
    isolation::is_isolated, network, service::Site, wait::wait_within,
};

/// The names of the Services by which [`Lab::settle`] watches the proxies start with this.
const MARK: &str = "lab-mark";

pub struct Lab {
    // Fields are dropped in this order: proxies before pods, and pods before their nodes.
    /// The proxies of [`Lab::use_proxies`], in the order of the nodes.
    pub proxies: Vec<Proxy>,
    /// A pod on n1.
    pub client: Host,
    /// A pod on n1 whose sockets the cgroup hooks do not see.
    pub vm: Host,
    /// The digit in a backend pod's name is its node's.
    pub a1: Host,
    pub a2: Host,
    pub b2: Host,
    pub a3: Host,
    pub n1: Node,
    pub n2: Node,
    pub n3: Node,
    /// A client beyond the router. It also has the addresses `addresses.plus(1)` to `plus(15)`.
    pub outside: Host,
    pub router: Host,
    pub store: Store,
    pub wiring: Wiring,
    ledger: Ledger,
    routes: Mutex<BTreeMap<IpAddr, IpAddr>>,
}

/// What has been handed out, and must not be again while the store lives.
#[derive(Default)]
struct Ledger {
    serials: AtomicU32,
    /// For each proxy name, its mark's serial number and how often the mark has moved.
    marks: Mutex<BTreeMap<Option<String>, (u32, u32)>>,
}

impl Lab {
    /// Builds the cluster, with no proxy yet. A process can make one lab, after [`isolate`](crate::isolate).
    pub fn new(wiring: Wiring, source: Source) -> Self {
        assert!(is_isolated(), "call isolate() first: the lab must not touch the machine's own network");
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let router = network::router();
        let store = Store::new(source, &router);
        Self::wire(router, store, Ledger::default(), wiring)
    }

    /// Replaces every node, pod and proxy with a fresh one. The control plane, which is slow to start, stays.
    pub fn rewire(self, wiring: Wiring) -> Self {
        let (router, store, ledger) = self.dismantle();
        Self::wire(router, store, ledger, wiring)
    }

    fn dismantle(self) -> (Host, Store, Ledger) {
        (self.router, self.store, self.ledger)
    }

    fn wire(router: Host, store: Store, ledger: Ledger, wiring: Wiring) -> Self {
        let [n1, n2, n3] = [1, 2, 3].map(|number| Node::new(&router, number, wiring));
        let lab = Self {
            proxies: Vec::new(),
            client: n1.pod("client"),
            vm: n1.vm("vm"),
            a1: n1.pod("a1"),
            a2: n2.pod("a2"),
            b2: n2.pod("b2"),
            a3: n3.pod("a3"),
            outside: network::outside(&router, wiring.offloads),
            routes: Mutex::default(),
            n1,
            n2,
            n3,
            router,
            store,
            wiring,
            ledger,
        };
        lab.reset();
        lab.introduce_neighbours();
        lab
    }

    /// A new link takes a moment to carry IPv6. After this, no test loses its first packet to that.
    fn introduce_neighbours(&self) {
        let pods = self.pods();
        for family in FAMILIES {
            for (client, server) in
                pods.map(|pod| (pod, &self.a2)).into_iter().chain(self.nodes().map(|node| (&self.outside, &**node)))
            {
                knock(client, server.address(family));
            }
        }
    }

    pub fn pods(&self) -> [&Host; 6] {
        [&self.client, &self.vm, &self.a1, &self.a2, &self.b2, &self.a3]
    }

    pub fn nodes(&self) -> [&Node; 3] {
        [&self.n1, &self.n2, &self.n3]
    }

    #[track_caller]
    pub fn api(&self) -> &ApiServer {
        self.store.api.as_ref().expect("this lab has no API server")
    }

    /// Begins a Service with these backends.
    pub fn service(&self, backends: &[&dyn Backend]) -> Draft<'_> {
        Draft::new(self, self.ledger.serials.fetch_add(1, Ordering::Relaxed)).backends(backends)
    }

    /// Has this proxy, or none, run on every node. Proxies that already run as asked are kept.
    #[track_caller]
    pub fn use_proxies(&mut self, spec: Option<&ProxySpec>) {
        let is_fit = |proxy: &Proxy| proxy.is_running() && !proxy.was_removed() && Some(&proxy.spec()) == spec;
        let old = std::mem::take(&mut self.proxies);
        let kept = Vec::from_iter(old.into_iter().map(|proxy| is_fit(&proxy).then_some(proxy)));
        if kept.is_empty() || kept.iter().any(Option::is_none) {
            self.forget_connections();
        }
        let Some(spec) = spec else { return };
        let start = |node| {
            let proxy = self.prepare(node, spec);
            proxy.spawn();
            proxy
        };
        let mut kept = kept.into_iter();
        self.proxies = self.nodes().map(|node| kept.next().flatten().unwrap_or_else(|| start(node))).into();
        self.proxies.iter().for_each(Proxy::wait_ready);
    }

    /// A new proxy does not know which SNAT ports the last one used. A backend that still knew one would turn a SYN away.
    pub fn forget_connections(&self) {
        for host in
            [&self.vm, &self.a1, &self.a2, &self.b2, &self.a3].into_iter().chain(self.nodes().map(|node| &**node))
        {
            host.run("ss --kill --tcp state connected '( sport >= :8000 and sport < :10000 )'");
        }
        self.nodes().iter().for_each(|node| drop(node.run("conntrack -F; conntrack -F -f ipv6")));
    }

    /// The proxy that [`Lab::use_proxies`] put on this node.
    #[track_caller]
    pub fn proxy(&self, node: &Node) -> &Proxy {
        &self.proxies[node.number as usize - 1]
    }

    /// A proxy of the caller's own, not yet started.
    pub fn prepare(&self, node: &Node, spec: &ProxySpec) -> Proxy {
        Proxy::new(node, &self.store, spec)
    }

    /// Starts a proxy of the caller's own, and waits until it is ready.
    #[track_caller]
    pub fn start(&self, node: &Node, spec: &ProxySpec) -> Proxy {
        let proxy = self.prepare(node, spec);
        proxy.restart();
        proxy
    }

    #[track_caller]
    pub fn start_everywhere(&self, spec: &ProxySpec) -> [Proxy; 3] {
        let proxies = self.nodes().map(|node| self.prepare(node, spec));
        proxies.iter().for_each(Proxy::spawn);
        proxies.iter().for_each(Proxy::wait_ready);
        proxies
    }

    /// Waits until the lab's running proxies have acted on every earlier change to Services and slices.
    #[track_caller]
    pub fn settle(&self) {
        self.settle_for(self.proxies.iter().filter(|proxy| proxy.is_running()));
    }

    /// The same for proxies of the caller's own, which must share a proxy name. Where two proxies serve one
    /// Service on one node, this waits only for the quicker.
    #[track_caller]
    pub fn settle_for<'a>(&self, proxies: impl IntoIterator<Item = &'a Proxy>) {
        let proxies: Vec<_> = proxies.into_iter().collect();
        let Some(spec) = proxies.first().map(|proxy| proxy.spec()) else { return };
        // A watch keeps its order, so a mark that has arrived follows all earlier changes. It may be programmed
        // first of its batch, though, and only a second mark shows that the batch is done.
        for _ in 0..2 {
            let mark = self.next_mark(spec.proxy_name()).submit();
            for proxy in &proxies {
                FAMILIES.into_iter().for_each(|family| knock(proxy.host(), mark.cluster_ip(family)));
            }
        }
    }

    /// A Service on a port that it never had before. The port's name is new too, so the slices must also arrive.
    fn next_mark(&self, proxy_name: Option<&str>) -> Draft<'_> {
        let mut marks = self.ledger.marks.lock().unwrap();
        let first = || (self.ledger.serials.fetch_add(1, Ordering::Relaxed), 0);
        let (serial, moves) = marks.entry(proxy_name.map(Into::into)).or_insert_with(first);
        *moves += 1;
        let mark = Draft::new(self, *serial).name(&format!("{MARK}-{serial}")).proxy_name(proxy_name);
        // Each move drops its backend from a port, which must not get that backend probed.
        mark.annotate("failover", "false")
            .backends(&[&self.a2])
            .protocols(&["TCP"])
            .port(1000 + (*moves % 60_000) as u16)
    }

    /// Has the router send these addresses to a node.
    pub fn route(&self, targets: &[Addresses], via: Addresses) {
        let mut routes = self.routes.lock().unwrap();
        let wanted = targets.iter().flat_map(|target| FAMILIES.map(|family| (target.of(family), via.of(family))));
        let changed = wanted.filter(|&(target, via)| routes.insert(target, via) != Some(via));
        let batch: String = changed.map(|(target, via)| format!("route replace {target} via {via}\n")).collect();
        if !batch.is_empty() {
            self.router.run(&format!("ip -batch - <<END\n{batch}END"));
        }
    }

    /// Deletes all Services, restores the Node objects, and starts the API server if it was stopped.
    pub fn reset(&self) {
        self.store.api.iter().for_each(ApiServer::start);
        for object in self.store.objects() {
            if object["kind"] != "Node"
                && !object["metadata"]["name"].as_str().is_some_and(|name| name.starts_with(MARK))
            {
                self.store.delete(&object);
            }
        }
        self.nodes().iter().for_each(|node| self.store.put(&node.object()));
    }

    /// Makes every host forget the path MTUs that it has learned.
    pub fn forget_path_mtus(&self) {
        let others = [&self.outside, &self.client, &self.vm, &self.a1, &self.a2, &self.b2, &self.a3];
        for host in self.nodes().map(|node| &**node).into_iter().chain(others) {
            host.sysctl(&["ipv4/route/flush=1"]);
            host.run("ip -6 route flush cache");
        }
    }
}

impl Site for Lab {
    fn store(&self) -> &Store {
        &self.store
    }

    fn settle(&self) {
        self.settle();
    }

    fn route(&self, targets: &[Addresses], via: Addresses) {
        self.route(targets, via);
    }
}

/// Waits until a TCP handshake succeeds. Early SYNs are lost, so it starts with short tries. After an
/// outage of the API server, a proxy may back off for a minute before it catches up.
#[track_caller]
fn knock(client: &Host, address: SocketAddr) {
    let mut patience = Duration::from_millis(10);
    wait_within(2 * PATIENCE, &format!("{} to reach {address}", client.name), || {
        patience = (patience * 3 / 2).min(Duration::from_secs(1));
        let socket = client.dial(address).socket(Type::STREAM)?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.connect_timeout(&address.into(), patience)
    });
}
