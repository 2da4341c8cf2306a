//! Whom a backend takes a client for, in terms that are the same under any proxy.

use std::net::SocketAddr;

use crate::{Dial, Family, Lab, Reply};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The client's own address; for a node, any of its addresses.
    Client,
    Node(String),
    Frontend,
    Other(SocketAddr),
}

impl Lab {
    pub fn origin(&self, dial: Dial, reply: &Reply) -> Origin {
        let ip = reply.client.ip();
        match self.nodes().into_iter().find(|node| node.owns(ip)) {
            _ if ip == dial.host.ip(Family::of(ip)) => Origin::Client,
            Some(node) if node.name == dial.host.name => Origin::Client,
            Some(node) => Origin::Node(node.name.clone()),
            None if ip == dial.to.ip() => Origin::Frontend,
            None => Origin::Other(reply.client),
        }
    }
}
