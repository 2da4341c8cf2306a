//! Flows that the kernel's own NAT is carrying: kube-proxy's, from before shunt came or from beside it.

use std::{collections::HashMap, io, net::IpAddr};

use anyhow::{Context, Result};
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status},
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use shunt_common::{
    AddrPort, Port,
    flow::{Path, Side, Tuple},
    node::Inherited,
    service::FrontendKey,
    time,
    wire::Proto,
};

use super::{Maps, flows, maps};
use crate::{netlink::Netlink, node::links::has_ipvs_device};

const CTA_STATUS_MASK: u16 = 26;
const TCP_CONNTRACK_SYN_SENT: u8 = 1;
const TCP_CONNTRACK_SYN_RECV: u8 = 2;
const TCP_CONNTRACK_ESTABLISHED: u8 = 3;

struct KernelFlow {
    original: Tuple,
    reply: Tuple,
    seconds_left: u32,
    tcp_state: Option<u8>,
    /// IPVS changes a flow's destination without giving it the DNAT status.
    is_ipvs: bool,
}

/// Tells the programs which flows to leave to the kernel, and the socket hooks which to leave to the packet path.
/// SNAT also learns which source ports they hold. Returns the number of entries.
///
/// With `only_forget`, it merely drops those that have ended.
pub fn inherit(maps: &mut Maps, only_forget: bool) -> Result<usize> {
    let now = maps::now();
    let mut wanted = HashMap::new();
    let mut kernel_flows = if has_ipvs_device() { translated_flows(Vec::new())? } else { destination_nat_flows()? };
    // Left to IPVS, a UDP flow would go unserved once its virtual server is removed.
    kernel_flows.retain(|flow| !(flow.is_ipvs && flow.original.proto == Proto::UDP));
    for KernelFlow { original, reply, seconds_left, tcp_state, .. } in kernel_flows {
        let expires_at = now.wrapping_add(time::seconds(seconds_left.min(1 << 21)).min(Inherited::LONGEST));
        if original.proto == Proto::UDP && !only_forget {
            // The programs took its replies for the node's own flow.
            maps.flows.untranslated.delete(&original)?;
        }
        let is_opening = matches!(tcp_state, Some(TCP_CONNTRACK_SYN_SENT | TCP_CONNTRACK_SYN_RECV)).into();
        let flow = Inherited { backend: reply.src, backend_port: reply.src_port, is_opening, expires_at };
        wanted.insert(original, flow);
        // The programs note a UDP flow's port by themselves, from its packets.
        wanted.extend((original.proto != Proto::UDP).then_some((reply, flow)));
        wanted.extend(as_a_socket_hook_sees_it(&original).map(|key| (key, flow)));
    }
    for flows::Tracked { key, client, .. } in flows::read_udp(maps)? {
        let (to, expires_at) = (client.rule.delivered(), now.wrapping_add(client.timeout(&client.direction)));
        let flow = Inherited { backend: to.dst, backend_port: to.dst_port, is_opening: 0, expires_at };
        if matches!(client.rule.path, Path::STACK | Path::HAIRPIN | Path::NODE) {
            wanted.extend(as_a_socket_hook_sees_it(&key).map(|key| (key, flow)));
        }
    }
    if only_forget {
        wanted.retain(|key, _| maps.inherited.get(key).is_ok_and(|known| known.is_some()));
    }
    let count = wanted.len();
    maps.inherited.set_all(wanted)?;
    Ok(count)
}

/// A socket hook runs before the source address is chosen, and meets only UDP in mid-flow.
fn as_a_socket_hook_sees_it(key: &Tuple) -> Option<Tuple> {
    let unbound = AddrPort::new(key.src.unspecified(), key.src_port);
    (key.proto == Proto::UDP).then(|| Tuple::new(unbound, key.destination(), key.proto, Side::INGRESS))
}

/// Ends the kernel's UDP flows to shunt's frontends whose backend no longer serves, as kube-proxy would if it were
/// there. Returns their frontends.
pub fn remove_stale(maps: &Maps, removed_frontends: &[FrontendKey]) -> Result<Vec<AddrPort>> {
    let (mut stale, tables) = (Vec::new(), maps.tables()?);
    for flow in destination_nat_flows()?.iter().filter(|flow| flow.original.proto == Proto::UDP) {
        let to = flow.original.destination();
        let is_stale = match tables.find_frontend(to, Proto::UDP) {
            Some((_, frontend)) => !maps.is_serving(frontend.id, flow.reply.source())?,
            None => {
                let was = |addr| removed_frontends.contains(&FrontendKey::new(addr, to.port, Proto::UDP));
                was(to.addr) || was(to.addr.unspecified()) && maps.devices.addresses.get(&to.addr)?.is_some()
            }
        };
        if is_stale {
            delete(&flow.original)?;
            stale.push(to);
        }
    }
    Ok(stale)
}

/// The open TCP connections whose destination the kernel translates, as their clients address them.
pub fn established_tcp() -> Result<Vec<Tuple>> {
    let is_established = |flow: &KernelFlow| flow.tcp_state == Some(TCP_CONNTRACK_ESTABLISHED);
    Ok(destination_nat_flows()?.into_iter().filter(is_established).map(|flow| flow.original).collect())
}

fn destination_nat_flows() -> Result<Vec<KernelFlow>> {
    let mask = DefaultNla::new(CTA_STATUS_MASK, Status::DstNat.bits().to_be_bytes().into());
    translated_flows(vec![ConntrackAttribute::CtaStatus(Status::DstNat), ConntrackAttribute::Other(mask)])
}

/// The flows that the kernel sends to another destination than their client's. With no `filter`, it lists every flow.
fn translated_flows(filter: Vec<ConntrackAttribute>) -> Result<Vec<KernelFlow>> {
    let mut flows = Vec::new();
    let dump = Netlink::open(NETLINK_NETFILTER).and_then(|netlink| {
        netlink.visit(
            message(NetfilterProtoFamily::Unspec, ConntrackMessage::Get(filter)),
            |found: NetfilterMessage| {
                if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = found.inner {
                    flows.extend(flow(&attributes));
                }
            },
        )
    });
    match dump {
        // A kernel with no conntrack has no such flows.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(flows),
        result => result.map(|()| flows).context("cannot read the kernel's conntrack table"),
    }
}

fn message(family: NetfilterProtoFamily, request: ConntrackMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request)
}

fn flow(attributes: &[ConntrackAttribute]) -> Option<KernelFlow> {
    let (mut original, mut reply, mut seconds_left) = (None, None, 0);
    let (mut tcp_state, mut is_ipvs) = (None, false);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => original = tuple(parts),
            ConntrackAttribute::CtaTupleReply(parts) => reply = tuple(parts),
            ConntrackAttribute::CtaTimeout(seconds) => seconds_left = *seconds,
            ConntrackAttribute::CtaStatus(status) => is_ipvs = !status.contains(Status::DstNat),
            ConntrackAttribute::CtaProtoInfo(parts) => tcp_state = parts.iter().find_map(state_of),
            _ => {}
        }
    }
    let flow = KernelFlow { original: original?, reply: reply?, seconds_left, tcp_state, is_ipvs };
    (flow.reply.source() != flow.original.destination()).then_some(flow)
}

fn state_of(part: &ProtoInfo) -> Option<u8> {
    let ProtoInfo::TCP(fields) = part else { return None };
    fields.iter().find_map(|field| if let ProtoInfoTCP::State(state) = field { Some(*state) } else { None })
}

fn tuple(parts: &[conntrack::Tuple]) -> Option<Tuple> {
    let (mut src, mut dst, mut src_port, mut dst_port, mut proto) = (None, None, None, None, None);
    for part in parts {
        match part {
            conntrack::Tuple::Ip(fields) => fields.iter().for_each(|field| match field {
                IPTuple::SourceAddress(ip) => src = Some(*ip),
                IPTuple::DestinationAddress(ip) => dst = Some(*ip),
                _ => {}
            }),
            conntrack::Tuple::Proto(fields) => fields.iter().for_each(|field| match field {
                ProtoTuple::SourcePort(port) => src_port = Some(*port),
                ProtoTuple::DestinationPort(port) => dst_port = Some(*port),
                ProtoTuple::Protocol(number) => proto = Some(Proto((*number).into())),
                _ => {}
            }),
            _ => {}
        }
    }
    let peer = |ip: Option<IpAddr>, port: Option<u16>| Some(AddrPort::new(ip?.into(), Port::new(port?)));
    Some(Tuple::new(peer(src, src_port)?, peer(dst, dst_port)?, proto?, Side::INGRESS))
}

fn delete(original: &Tuple) -> io::Result<()> {
    let addresses = vec![IPTuple::SourceAddress(original.src.into()), IPTuple::DestinationAddress(original.dst.into())];
    let ports = vec![
        ProtoTuple::Protocol(original.proto.0.into()),
        ProtoTuple::SourcePort(original.src_port.number()),
        ProtoTuple::DestinationPort(original.dst_port.number()),
    ];
    let key = ConntrackAttribute::CtaTupleOrig(vec![conntrack::Tuple::Ip(addresses), conntrack::Tuple::Proto(ports)]);
    let family = if original.dst.is_v4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    match Netlink::open(NETLINK_NETFILTER)?.change(message(family, ConntrackMessage::Delete(vec![key])), 0) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
