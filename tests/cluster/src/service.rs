//! Services in front of the workload, whose endpoints the real controller keeps.

use std::net::{Ipv4Addr, SocketAddr};

use shunt_lab::Value;

use crate::{Node, network::on_router};

pub(crate) const PORT: u16 = 80;

/// A Service of type LoadBalancer, with one port for both TCP and UDP.
pub struct Service {
    pub object: Value,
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
