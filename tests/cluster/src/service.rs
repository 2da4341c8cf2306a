//! Services in front of the workload, whose endpoints the real controller keeps.

use std::net::{Ipv4Addr, SocketAddr};

use shunt_lab::{BACKEND_PORT, Value, json};

use crate::{Cluster, Node, Transport, eventually, names, network::on_router};

const PORT: u16 = 80;

/// A Service of type LoadBalancer, with one port for both TCP and UDP.
pub struct Service {
    app: String,
    pub object: Value,
}

impl Cluster {
    /// Puts a Service in front of the pods labelled `app`, and waits until it is served. It gets an address as a
    /// cloud's controller would give it one.
    #[track_caller]
    pub fn expose(&self, name: &str, app: &str, external_traffic_policy: &str) -> Service {
        let ports = ["TCP", "UDP"].map(|protocol| {
            json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT, "targetPort": BACKEND_PORT})
        });
        let spec = json!({
            "type": "LoadBalancer",
            "selector": {"app": app},
            "ports": ports,
            "externalTrafficPolicy": external_traffic_policy,
        });
        self.admin.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}));
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": self.next_balancer_ip()}]}}});
        self.admin.run(&format!("kubectl patch service {name} --subresource=status --type=merge -p '{status}'"));
        let service = Service { app: app.into(), object: self.admin.get(&format!("service {name}")) };
        self.await_service(&service);
        service
    }

    /// Waits until every node leads the Service's addresses to its ready pods, and to no others.
    #[track_caller]
    pub fn await_service(&self, service: &Service) {
        let pods = self.pods(&format!("app={}", service.app));
        for node in &self.nodes {
            eventually("the Service's endpoints", || {
                node.try_reach(Transport::Tcp, service.cluster_ip(), &names(&pods))
            });
            let balancer = self.outside.dial(service.balancer_via(node));
            eventually("the Service's outside address", || balancer.impatient().try_tcp());
        }
    }
}

impl Service {
    pub fn cluster_ip(&self) -> SocketAddr {
        at_port(&self.object["spec"]["clusterIP"])
    }

    pub fn node_port(&self, node: &Node) -> SocketAddr {
        node.at(self.object["spec"]["ports"][0]["nodePort"].as_u64().unwrap() as u16)
    }

    pub fn health_check(&self, node: &Node) -> SocketAddr {
        node.at(self.object["spec"]["healthCheckNodePort"].as_u64().expect("the Local policy") as u16)
    }

    pub fn balancer(&self) -> SocketAddr {
        at_port(&self.object["status"]["loadBalancer"]["ingress"][0]["ip"])
    }

    /// The load balancer's address, which the router sends to this node from now on.
    pub fn balancer_via(&self, node: &Node) -> SocketAddr {
        on_router(&format!("ip route replace {} via {}", self.balancer().ip(), node.ip));
        self.balancer()
    }
}

fn at_port(ip: &Value) -> SocketAddr {
    (ip.as_str().unwrap().parse::<Ipv4Addr>().unwrap(), PORT).into()
}
