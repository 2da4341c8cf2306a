//! A Service in which ports share what they have in common.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use ipnet::IpNet;

use super::select::{self, Share};
use crate::{Endpoint, Family, Frontend, HealthCheck, Protocol, Service, ServiceName, ServicePort, TrafficPolicy};

/// A [`Service`] whose endpoints are not worked out yet, and are named once for all the ports that have them.
///
/// It takes time and memory in proportion to the Service's objects, where a [`Service`] takes ports times endpoints.
/// It borrows nothing, so it can go to another thread while the view moves on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outline {
    /// Its namespace and name.
    pub name: ServiceName,
    /// The policy of its ClusterIPs.
    pub internal_policy: TrafficPolicy,
    /// The policy of its other frontends.
    pub external_policy: TrafficPolicy,
    /// How long a client stays with its backend, with ClientIP affinity.
    pub affinity: Option<Duration>,
    /// Its health-check port, if it has one.
    pub health_check: Option<HealthCheck>,
    /// The annotations under the prefix that the proxy asked for, by full key.
    pub annotations: BTreeMap<String, String>,
    /// One for each port and family.
    pub ports: Vec<PortOutline>,
    /// In the order of the first port that has each. Most Services have one for each family.
    pub groups: Vec<EndpointGroup>,
}

impl Outline {
    /// The number of endpoints and source ranges that its [`Service`] would hold, over all ports, at most. It is quick.
    pub fn expanded_size(&self) -> usize {
        let sizes: Vec<_> = self.groups.iter().map(EndpointGroup::size).collect();
        self.ports.iter().map(|port| sizes[port.group] + port.source_ranges.len()).fold(0, usize::saturating_add)
    }
}

/// A [`ServicePort`] that only names its endpoints.
///
/// Two ports with the same `group` have the same addresses, weights and standing. With the same `target_port` as well,
/// their endpoints are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortOutline {
    /// The port's name, which may be empty.
    pub name: Arc<str>,
    /// The transport protocol.
    pub protocol: Protocol,
    /// The family of every address below.
    pub family: Family,
    /// The frontends that this Service holds; those lost to another Service are left out.
    pub frontends: Vec<Frontend>,
    /// The sources that may reach its load-balancer frontends. Empty allows all. A family's ports share it.
    pub source_ranges: Arc<[IpNet]>,
    /// An index into [`Outline::groups`].
    pub group: usize,
    /// The port number of all its endpoints. `None` if there are no slices or they differ, as while a named port is
    /// being renumbered.
    pub target_port: Option<u16>,
}

/// The EndpointSlices behind one or more ports. Equal groups give equal endpoints.
#[derive(Clone, PartialEq, Eq)]
pub struct EndpointGroup {
    pub(super) shares: Vec<Share>,
    pub(super) zone: Option<String>,
}

impl EndpointGroup {
    /// The number of endpoints before duplicates are dropped. It is quick, so a proxy can check a limit first.
    pub fn size(&self) -> usize {
        self.shares.iter().map(|share| share.slice.endpoints.len()).sum()
    }

    /// Works out every endpoint, once, ordered by address.
    ///
    /// For ports with a [`target_port`](PortOutline::target_port), each address has port 0 in its place.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        select::endpoints(&self.shares, self.zone.as_deref())
    }
}

impl fmt::Debug for EndpointGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.shares.iter().map(|share| &share.slice.key)).finish()
    }
}

impl From<Outline> for Service {
    /// Gives each port its own copy of its endpoints and source ranges.
    fn from(outline: Outline) -> Self {
        let mut groups: Vec<_> = outline.groups.iter().map(EndpointGroup::endpoints).collect();
        let mut uses_left = vec![0_usize; groups.len()];
        outline.ports.iter().for_each(|port| uses_left[port.group] += 1);
        let expand = |PortOutline { name, protocol, family, frontends, source_ranges, group, target_port }| {
            uses_left[group] -= 1;
            let mut endpoints =
                if uses_left[group] == 0 { std::mem::take(&mut groups[group]) } else { groups[group].clone() };
            if let Some(number) = target_port {
                endpoints.iter_mut().for_each(|endpoint| endpoint.address.set_port(number));
            }
            ServicePort { name, protocol, family, frontends, source_ranges: source_ranges.to_vec(), endpoints }
        };
        Self {
            name: outline.name,
            internal_policy: outline.internal_policy,
            external_policy: outline.external_policy,
            affinity: outline.affinity,
            health_check: outline.health_check,
            annotations: outline.annotations,
            ports: outline.ports.into_iter().map(expand).collect(),
        }
    }
}
