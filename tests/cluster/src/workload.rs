//! shunt as the docs install it, the workload, and the traffic that checks both.

use std::{io, net::SocketAddr, thread, time::Duration};

use shunt_lab::{Probe, Stream, json};

use crate::{AGENTS, Cluster, Node, Pod, Service, Transport, docs, eventually, protocol::INNER_PORT, service::PORT};

impl Cluster {
    /// Joins the nodes, and installs shunt and the workloads.
    pub fn populate(&self) {
        self.install_shunt();
        self.add_workloads();
    }

    /// Joins the nodes first. They need not have a pod network yet.
    pub fn install_shunt(&self) {
        self.on_each_node(|node| node.join(&self.admin));
        // Until its kubelet has labelled a node, it counts for no DaemonSet, whose rollout would then end at once.
        self.admin.run("kubectl wait nodes --all --for=jsonpath='{.metadata.labels.kubernetes\\.io/os}' --timeout=10m");
        self.follow(&docs::section("install.md", "Install with Helm"));
    }

    pub fn add_dns(&self) {
        self.nodes[0].import("coredns");
        self.admin.run("kubectl wait nodes --all --for=condition=Ready --timeout=10m");
        self.admin.run("kubectl apply -f tests/cluster/manifests/dns.yaml");
    }

    pub fn add_workloads(&self) {
        self.add_dns();
        self.admin.run("kubectl apply -f tests/cluster/manifests/workloads.yaml");
        self.web.get_or_init(|| self.expose("web", "web", "Cluster"));
        self.await_dns();
    }

    /// The Service in front of [`Cluster::backends`].
    pub fn web(&self) -> &Service {
        self.web.get().expect("a populated cluster")
    }

    /// A Service with no node port, in front of another port of the same backends.
    pub fn expose_inside(&self) -> Service {
        let spec = json!({"selector": {"app": "web"}, "ports": [{"port": PORT, "targetPort": INNER_PORT}]});
        self.admin.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "inner"}, "spec": spec}));
        let (service, backends) = (Service { object: self.admin.get("service inner") }, self.backends());
        for node in &self.nodes {
            eventually("the Service's endpoints", || {
                node.try_reach(Transport::Tcp, service.cluster_ip(), &crate::names(&backends))
            });
        }
        service
    }

    /// Waits until every client can find a Service by its name.
    #[track_caller]
    pub fn await_dns(&self) {
        self.admin.rolled_out("-n kube-system deployment/coredns");
        for client in self.clients() {
            eventually("cluster DNS", || client.ask(Transport::Tcp, "web:80"));
        }
    }

    /// It ends CoreDNS's watch on the API server.
    pub fn restart_dns(&self) {
        self.admin.run("kubectl -n kube-system rollout restart deployment/coredns");
        self.await_dns();
    }

    /// Asserts that `web` reaches all its backends from every pod and node, and from outside through every node.
    #[track_caller]
    pub fn assert_serves(&self) {
        let (web, backends) = (self.web(), self.backends());
        let backends = crate::names(&backends);
        for (node, client) in self.nodes.iter().zip(self.clients()) {
            client.reaches("web:80", &backends);
            node.reaches(web.cluster_ip(), &backends);
            self.outside.reaches(web.node_port(node), &backends);
            self.outside.reaches(web.balancer_via(node), &backends);
        }
    }

    /// Probes that open new flows to `web` on those same paths.
    pub fn new_flows(&self) -> Vec<Probe<'_>> {
        let (web, mut probes) = (self.web(), Vec::<Probe>::new());
        for (node, client) in self.nodes.iter().zip(self.clients()) {
            probes.extend(Transport::ALL.map(|transport| client.probe(transport, web.cluster_ip())));
            probes.push(node.probe(Transport::Tcp, web.cluster_ip()));
            let outside = self.outside.dial(web.node_port(node));
            probes.push(Box::new(move || outside.try_tcp().map(drop)));
        }
        probes
    }

    /// Probes that each keep using a connection to `web` that is opened now: from each pod and node to each backend.
    pub fn inside_connections(&self) -> Vec<Probe<'static>> {
        self.pod_connections().into_iter().chain(self.node_connections(self.web())).collect()
    }

    pub fn pod_connections(&self) -> Vec<Probe<'static>> {
        self.connections_of(self.clients().iter().map(|pod| &**pod), self.web())
    }

    pub fn node_connections(&self, to: &Service) -> Vec<Probe<'static>> {
        self.connections_of(self.nodes.iter().map(|node| &**node), to)
    }

    fn connections_of<'a>(
        &self,
        clients: impl Iterator<Item = &'a crate::Client>,
        to: &Service,
    ) -> Vec<Probe<'static>> {
        let (backends, mut probes) = (self.backends(), Vec::new());
        for client in clients {
            for backend in &backends {
                let mut connections = (0..100).map(|_| client.connect(to.cluster_ip()));
                probes.push(connections.find(|open| open.reply.backend == backend.name).expect(&backend.name).probe());
            }
        }
        probes
    }

    /// The same from outside, through each node to each backend.
    pub fn outside_connections(&self) -> Vec<Probe<'static>> {
        let mut probes = Vec::<Probe>::new();
        for backend in self.backends() {
            for node in &self.nodes {
                let stream = self.connect_from_outside(self.web().node_port(node), &backend);
                probes.push(Box::new(move || stream.try_echo(32)));
            }
        }
        probes
    }

    /// New flows, and open connections from inside and outside.
    pub fn all_traffic(&self) -> Vec<Probe<'_>> {
        [self.new_flows(), self.inside_connections(), self.outside_connections()].into_iter().flatten().collect()
    }

    /// Probes that check each node as a cloud's load balancer does: it takes two failures in a row.
    pub fn health_checks(&self) -> Vec<Probe<'_>> {
        let check = |node: &Node| -> Probe {
            let port = node.at(10256);
            let is_healthy = move || self.outside.http_status(port, "/healthz") == Some(200);
            let again = move || {
                thread::sleep(Duration::from_secs(2));
                is_healthy()
            };
            Box::new(move || (is_healthy() || again()).then_some(()).ok_or(io::Error::other(format!("{port} is down"))))
        };
        self.nodes.iter().map(check).collect()
    }

    /// Connects until the connection leads to this backend.
    #[track_caller]
    pub fn connect_from_outside(&self, to: SocketAddr, backend: &Pod) -> Stream {
        let mut streams = (0..100).map(|_| self.outside.dial(to).tcp());
        streams.find(|stream| stream.reply.backend == backend.name).expect(&backend.name)
    }

    /// Waits for shunt's pods to go, and asserts that they have left no state and no filter behind.
    #[track_caller]
    pub fn assert_shunt_is_gone(&self) {
        eventually("shunt's pods to go", || {
            match self.admin.run(&format!("kubectl get pods -A -l {AGENTS} -o name")) {
                pods if pods.is_empty() => Ok(()),
                pods => Err(pods),
            }
        });
        for node in &self.nodes {
            assert!(!node.run("ls /sys/fs/bpf").contains("shunt"), "{} still has shunt's pins", node.name);
            let filters = node.run("tc filter show dev eth0 ingress; tc filter show dev eth0 egress");
            // Each priority has a line of its own, which names no program.
            let has_cilium = filters.contains("cil_");
            let is_ciliums =
                |line: &str| line.contains("cil_") || has_cilium && line.trim_end().ends_with("bpf chain 0");
            assert!(filters.lines().all(is_ciliums), "{} still has {filters}", node.name);
        }
    }
}
