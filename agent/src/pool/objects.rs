//! What the pool keeps of Services, Nodes and Leases.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use ipnet::IpNet;
use jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shunt_common::neighbour::Mac;
use shunt_services::{Family, ServiceName, parse_ip};

const CLASS: &str = "shunt.dev/pool";
const ADDRESSES: &str = "shunt.dev/addresses";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// The status condition whose message lists the addresses that shunt has written.
pub const CONDITION: &str = "shunt.dev/AddressesAssigned";
/// The annotation of a node's Lease.
pub const MEMBER: &str = "shunt.dev/announcer";

pub trait Lean: Sized + Clone + PartialEq + 'static {
    /// `None` for an object of no account.
    fn of(object: &DynamicObject) -> Option<Self>;
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn ip(text: &Value) -> Option<IpAddr> {
    parse_ip(text.as_str()?)
}

fn condition<'a>(object: &'a DynamicObject, kind: &str) -> Option<&'a Value> {
    items(&object.data["status"]["conditions"]).find(|condition| condition["type"] == kind)
}

/// A Service of type LoadBalancer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub name: ServiceName,
    pub version: String,
    pub created: i64,
    /// It has no class or shunt's, and no host name in its status.
    pub is_for_pool: bool,
    pub families: Vec<Family>,
    pub ports: BTreeSet<(u64, String)>,
    /// The addresses that it asks for, or why they cannot be read.
    pub wanted: Result<Vec<IpAddr>, String>,
    /// In its status.
    pub held: Vec<IpAddr>,
    /// In [`CONDITION`].
    pub assigned: Vec<IpAddr>,
}

impl Lean for Request {
    fn of(object: &DynamicObject) -> Option<Self> {
        let (spec, ingress) = (&object.data["spec"], &object.data["status"]["loadBalancer"]["ingress"]);
        (spec["type"] == "LoadBalancer").then_some(())?;
        let port = |port: &Value| Some((port["port"].as_u64()?, port["protocol"].as_str().unwrap_or("TCP").into()));
        let asked = object.annotations().get(ADDRESSES).map(|text| (ADDRESSES, text.as_str()));
        let asked = asked.or(spec["loadBalancerIP"].as_str().map(|text| ("loadBalancerIP", text)));
        let assigned = condition(object, CONDITION).and_then(|condition| condition["message"].as_str());
        Some(Self {
            name: ServiceName::new(object.metadata.namespace.as_deref()?, object.metadata.name.as_deref()?),
            version: object.resource_version()?,
            created: object.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            is_for_pool: spec["loadBalancerClass"].as_str().is_none_or(|class| class == CLASS)
                && items(ingress).all(|entry| entry["hostname"].is_null()),
            families: items(&spec["clusterIPs"]).filter_map(ip).map(Family::of).collect(),
            ports: items(&spec["ports"]).filter_map(port).collect(),
            wanted: asked.map_or(Ok(Vec::new()), |(field, text)| wanted(field, text)),
            held: items(ingress).filter_map(|entry| ip(&entry["ip"])).collect(),
            assigned: assigned.unwrap_or_default().split(',').filter_map(parse_ip).collect(),
        })
    }
}

fn wanted(field: &str, text: &str) -> Result<Vec<IpAddr>, String> {
    let words = text.split(',').map(str::trim).filter(|word| !word.is_empty());
    match words.take(3).map(parse_ip).collect::<Option<Vec<_>>>() {
        Some(ips) if ips.len() < 2 || ips.len() == 2 && ips[0].is_ipv4() != ips[1].is_ipv4() => Ok(ips),
        _ => Err(format!("{field} must be one IP address, or one of each family with a comma between")),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub is_excluded: bool,
    pub is_ready: bool,
    /// One of each family, with an ExternalIP before an InternalIP.
    pub addresses: Vec<IpAddr>,
}

impl Lean for Node {
    fn of(object: &DynamicObject) -> Option<Self> {
        let of_kind = |kind| items(&object.data["status"]["addresses"]).filter(move |address| address["type"] == kind);
        let all = || of_kind("ExternalIP").chain(of_kind("InternalIP")).filter_map(|address| ip(&address["address"]));
        Some(Self {
            name: object.metadata.name.clone()?,
            uid: object.uid()?,
            is_excluded: object.labels().contains_key(EXCLUDED),
            is_ready: condition(object, "Ready").is_none_or(|ready| ready["status"] == "True"),
            addresses: all().find(IpAddr::is_ipv4).into_iter().chain(all().find(IpAddr::is_ipv6)).collect(),
        })
    }
}

/// A node whose agent has the pool, as its Lease says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub node: String,
    pub pool: String,
    /// When the node's pool became that. While a change rolls out, the newest counts.
    pub pool_since: i64,
    pub excluded: bool,
    pub interfaces: Vec<Interface>,
}

/// One of a node's addresses, in a subnet where it can announce others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub address: IpNet,
    pub mac: Hardware,
}

impl Member {
    pub fn interface_for(&self, ip: IpAddr) -> Option<&Interface> {
        self.interfaces.iter().filter(|one| one.address.contains(&ip)).max_by_key(|one| one.address.prefix_len())
    }

    /// A time for a pool that is new to this node. It is after every other's, whatever the clocks say.
    pub fn next_pool_time<'a>(members: impl Iterator<Item = &'a Self>) -> i64 {
        members.map(|member| member.pool_since.saturating_add(1)).fold(Timestamp::now().as_second(), i64::max)
    }
}

impl Lean for Member {
    fn of(object: &DynamicObject) -> Option<Self> {
        serde_json::from_str(object.annotations().get(MEMBER)?).ok()
    }
}

/// A MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware(pub [u8; 6]);

impl From<Mac> for Hardware {
    fn from(mac: Mac) -> Self {
        Self(bytemuck::cast(mac))
    }
}

impl From<Hardware> for Mac {
    fn from(Hardware(bytes): Hardware) -> Self {
        bytemuck::cast(bytes)
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}
