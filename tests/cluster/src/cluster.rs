//! The whole cluster: its nodes, its control plane, and the objects in it.

use std::{
    env,
    fs::File,
    io::Write,
    net::Ipv4Addr,
    sync::{
        OnceLock,
        atomic::{AtomicU8, Ordering},
    },
    thread,
};

use shunt_lab::{BACKEND_PORT, Host, Value, json, lab_dir};

use crate::{
    AGENTS, ControlPlane, Node, POD_CIDR, Pod, ROUTER, Service, Transport, eventually, names, network, node::Guest,
    service::PORT,
};

/// On the nodes' network, and on two that a scenario adds.
const POOL: &str = "192.0.2.240-192.0.2.250,172.30.0.240,172.30.7.240";

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub admin: ControlPlane,
    /// A client beyond the router.
    pub outside: Host,
    /// With a comma between the families.
    pub pod_ranges: String,
    pub(crate) web: OnceLock<Service>,
    balancers: AtomicU8,
}

impl Cluster {
    /// Boots the guests, and starts the control plane. Call [`shunt_lab::isolate`] first.
    pub fn boot() -> Self {
        let guests = env::var("LAB_GUESTS").expect("the guests, which `cargo xtask cluster-test` makes");
        let guests: Vec<Guest> = serde_json::from_str(&guests).unwrap();
        let outside = network::build();
        let nodes: Vec<_> = (1..).zip(guests).map(|(number, guest)| Node::power_on(number, guest)).collect();
        let admin = ControlPlane::start(nodes.iter().map(|node| &*node.name));
        nodes.iter().for_each(Node::await_new_boot);
        Self { nodes, admin, outside, pod_ranges: POD_CIDR.into(), web: OnceLock::new(), balancers: 0.into() }
    }

    /// Makes the cluster dual-stack, before its nodes join.
    pub fn add_ipv6(&mut self) {
        network::on_router(&format!(
            "ip address add {}/64 dev fabric nodad; ip route add blackhole {}",
            network::ROUTER_V6,
            network::SERVICE_CIDR_V6
        ));
        self.nodes.iter_mut().for_each(Node::add_ipv6);
        self.pod_ranges = format!("{POD_CIDR},{}", network::POD_CIDR_V6);
    }

    /// Runs blocks from the docs as they stand, with the shell variables that the docs ask for.
    #[track_caller]
    pub fn follow(&self, blocks: &[String]) {
        let variables = format!(
            "IMAGE_REPOSITORY=localhost/shunt API_SERVER=https://{ROUTER}:6443 CLUSTER_CIDR={} POOL={POOL}",
            self.pod_ranges
        );
        for block in blocks {
            let mut log = File::options().create(true).append(true).open(lab_dir().join("logs/docs.log")).unwrap();
            log.write_all(block.as_bytes()).unwrap();
            let ran = self.admin.try_run(&format!("set -u; {variables}\n{block}"));
            writeln!(log, "{}{}", ran.stdout, ran.stderr).unwrap();
            ran.success();
        }
    }

    /// Waits until each node has one pod with this label and it is ready. They are in the order of the nodes.
    #[track_caller]
    pub fn pods(&self, label: &str) -> Vec<Pod> {
        eventually(&format!("a ready pod with {label} on each node"), || {
            let list = self.admin.get(&format!("pods --all-namespaces --selector {label}"));
            let mut pods =
                list["items"].as_array().unwrap().iter().map(Pod::if_ready).collect::<Result<Vec<_>, _>>()?;
            pods.sort_by(|a, b| a.node.cmp(&b.node));
            let nodes: Vec<_> = pods.iter().map(|pod| pod.node.clone()).collect();
            if nodes.iter().eq(self.nodes.iter().map(|node| &node.name)) { Ok(pods) } else { Err(format!("{nodes:?}")) }
        })
    }

    /// shunt's own pods.
    #[track_caller]
    pub fn agents(&self) -> Vec<Pod> {
        self.pods(AGENTS)
    }

    #[track_caller]
    pub fn clients(&self) -> Vec<Pod> {
        self.pods("app=client")
    }

    #[track_caller]
    pub fn backends(&self) -> Vec<Pod> {
        self.pods("app=web")
    }

    /// Puts a Service in front of the pods labelled `app`, and waits until it is served. It gets an address as a
    /// cloud's controller would give it one.
    #[track_caller]
    pub fn expose(&self, name: &str, app: &str, external_traffic_policy: &str) -> Service {
        let service = self.add_service(name, &json!({"app": app}), external_traffic_policy);
        self.await_service(&service);
        service
    }

    /// The same for any selector, with no wait.
    #[track_caller]
    pub fn add_service(&self, name: &str, selector: &Value, external_traffic_policy: &str) -> Service {
        let ports = ["TCP", "UDP"].map(|protocol| {
            json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT, "targetPort": BACKEND_PORT})
        });
        let spec = json!({
            "type": "LoadBalancer",
            "selector": selector,
            "ports": ports,
            "externalTrafficPolicy": external_traffic_policy,
        });
        self.admin.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}));
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": self.next_balancer_ip()}]}}});
        self.admin.run(&format!("kubectl patch service {name} --subresource=status --type=merge -p '{status}'"));
        Service { object: self.admin.get(&format!("service {name}")) }
    }

    /// Waits until every node leads the Service's addresses to its ready pods, and to no others.
    #[track_caller]
    pub fn await_service(&self, service: &Service) {
        let pods = self.pods(&format!("app={}", service.object["spec"]["selector"]["app"].as_str().unwrap()));
        for node in &self.nodes {
            eventually("the Service's endpoints", || {
                node.try_reach(Transport::Tcp, service.cluster_ip(), &names(&pods))
            });
            let balancer = self.outside.dial(service.balancer_via(node));
            eventually("the Service's outside address", || balancer.impatient().try_tcp());
        }
    }

    /// Does `work` for all nodes at once.
    pub fn on_each_node(&self, work: impl Fn(&Node) + Sync) {
        thread::scope(|scope| self.nodes.iter().for_each(|node| drop(scope.spawn(|| work(node)))));
    }

    fn next_balancer_ip(&self) -> Ipv4Addr {
        Ipv4Addr::new(203, 0, 113, 1 + self.balancers.fetch_add(1, Ordering::Relaxed))
    }
}
