//! The kernel's conntrack table, which has the flows that netfilter translates for shunt, and kube-proxy's.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use netlink_packet_core::{DefaultNla, NLA_F_NESTED, Nla};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status},
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use shunt_common::{
    AddrPort, Port,
    flow::{Side, Tuple},
    netfilter::DSR_ZONE,
    node::control,
    service::{Frontend, FrontendKey},
    wire::Proto,
};

use crate::{
    datapath::{
        kernel::maps::{self, Maps},
        services::ejections::Ejections,
    },
    netlink::{self, Netlink, Raw, encode_attributes},
};

const CANNOT_READ: &str = "cannot read the kernel's conntrack table";
// From `linux/netfilter/nfnetlink_conntrack.h`.
const IPCTNL_MSG_CT_GET: u16 = 0x101;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];
const CTA_HELP: u16 = 5;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const CTA_STATUS_MASK: u16 = 26;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
pub const TCP_ESTABLISHED: u8 = 3;
pub const TCP_CLOSE_WAIT: u8 = 5;
const TCP_CLOSE: u8 = 8;
// From `linux/netfilter/nf_conntrack_tcp.h`.
const CLOSE_INIT: u8 = 0x04;
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
const MAXACK_SET: u8 = 0x20;
const LOOSENED_MASK: u8 = BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET;

#[derive(Clone, Copy, Debug)]
pub struct KernelFlow {
    pub original: Tuple,
    pub reply: Tuple,
    pub seconds_left: u32,
    pub tcp_state: Option<u8>,
    pub is_answered: bool,
    /// Something in the kernel reads or shifts its payload.
    pub has_helper: bool,
    /// Of each direction.
    tcp_flags: [u8; 2],
    /// IPVS changes a flow's destination without this status.
    is_dnat: bool,
    zone: u16,
}

impl KernelFlow {
    pub fn is_translated(&self) -> bool {
        self.is_dnat
    }

    /// No segment is invalid for its sequence numbers.
    pub fn is_liberal(&self) -> bool {
        self.tcp_flags.iter().all(|flags| flags & BE_LIBERAL != 0)
    }

    /// It is as [`KernelFlows::loosen`] leaves it.
    pub fn is_loosened(&self) -> bool {
        self.tcp_flags.iter().all(|flags| flags & LOOSENED_MASK == BE_LIBERAL)
    }

    /// It is as [`KernelFlows::close`] leaves it. The kernel gives that flag to only one direction.
    pub fn is_closed_by_agent(&self) -> bool {
        self.tcp_state == Some(TCP_CLOSE) && self.tcp_flags.iter().all(|flags| flags & CLOSE_INIT != 0)
    }

    pub fn is_open(&self) -> bool {
        let open_states = TCP_ESTABLISHED..=TCP_CLOSE_WAIT;
        self.is_answered && self.tcp_state.is_none_or(|state| open_states.contains(&state))
    }
}

/// Shows `visit` every flow whose destination netfilter translates, whoever asked for that.
pub fn visit_translated(visit: impl FnMut(KernelFlow)) -> Result<()> {
    let dnat = Status::DstNat.bits().to_be_bytes();
    let filter = encode_attributes([(CTA_STATUS, &dnat[..]), (CTA_STATUS_MASK, &dnat)]);
    match KernelFlows::open().and_then(|table| table.scan(libc::AF_UNSPEC, &filter, visit)) {
        // A kernel with no conntrack has no such flows.
        Err(error) if netlink::is_unsupported(&error) => Ok(()),
        result => result.context(CANNOT_READ),
    }
}

/// Tells the programs of the UDP flows that the kernel translates, which `--routing direct` must leave to it.
pub fn note_udp(maps: &Maps) -> Result<()> {
    let mut flows = Vec::new();
    visit_translated(|flow| flows.extend((flow.original.proto == Proto::UDP).then_some(flow.original)))?;
    Ok(flows.iter().try_for_each(|flow| maps.flows.untranslated.put(flow, &maps::now()))?)
}

/// Closing a netfilter socket can hold up changes to nftables, so a thread that needs one often keeps it.
pub struct KernelFlows(Netlink);

impl KernelFlows {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    /// Ends the UDP flows to shunt's frontends that lead to no serving backend, as kube-proxy does, or to an ejected one.
    /// Returns their frontends. `keep` is shown each other flow that netfilter translates for a frontend.
    pub fn remove_stale(
        &self,
        maps: &Maps,
        removed_frontends: &[FrontendKey],
        keep: impl Fn(&KernelFlow, &Frontend) -> io::Result<()>,
    ) -> Result<Vec<AddrPort>> {
        let (tables, is_draining) = (maps.tables()?, maps.read_control(control::DRAINING)? != 0);
        let ejections = Ejections::read(maps)?;
        let is_stale = |flow: &KernelFlow| -> io::Result<bool> {
            let to = flow.original.destination();
            let was = |addr| {
                removed_frontends
                    .iter()
                    .any(|key| (key.addr, key.proto) == (addr, Proto::UDP) && key.ports().contains(to.port))
            };
            let may_be_decapsulated = flow.is_dnat && maps.devices.addresses.get(&to.addr)?.is_none();
            let at_another_node = || may_be_decapsulated.then(|| tables.find_node_port(to, Proto::UDP))?;
            Ok(match tables.find_frontend(to, Proto::UDP).or_else(at_another_node) {
                Some((_, frontend)) if flow.is_dnat => {
                    let backend = frontend.member_at(flow.reply.source());
                    let is_sound =
                        maps.is_serving(frontend.id, backend)? && !ejections.excludes(&frontend, Proto::UDP, &backend);
                    if is_sound {
                        keep(flow, &frontend)?;
                    }
                    !is_sound
                }
                // A switch such as Open vSwitch tracks the same flow in a zone of its own, before the node translates it.
                Some(_) if flow.zone != 0 => false,
                // It began before its Service did; unless an earlier release translates it after netfilter.
                Some((_, frontend)) => {
                    let key = Tuple::new(flow.original.source(), to, Proto::UDP, Side::EGRESS);
                    let backend = maps.flows.conntrack.get_from_either(&key)?.map(|entry| entry.rule.backend());
                    !is_draining && !backend.map_or(Ok(false), |backend| maps.is_serving(frontend.id, backend))?
                }
                None => {
                    flow.is_dnat
                        && (was(to.addr)
                            || was(to.addr.unspecified()) && maps.devices.addresses.get(&to.addr)?.is_some())
                }
            })
        };
        let mut stale = Vec::new();
        let judge = |flow| stale.extend(is_stale(&flow).map(|is_stale| is_stale.then_some(flow)).transpose());
        self.visit(Proto::UDP, judge)?;
        let end = |flow: KernelFlow| self.delete(&flow.original, flow.zone).map(|()| flow.original.destination());
        stale.into_iter().map(|flow| Ok(flow.and_then(end)?)).collect()
    }

    pub fn visit_tcp(&self, visit: impl FnMut(KernelFlow)) -> Result<()> {
        self.visit(Proto::TCP, visit)
    }

    fn visit(&self, proto: Proto, mut visit: impl FnMut(KernelFlow)) -> Result<()> {
        let protocol = nested(CTA_TUPLE_PROTO, &encode_attributes([(CTA_PROTO_NUM, &[proto.0][..])]));
        let by_protocol = encode_attributes([(CTA_FILTER_ORIG_FLAGS, &FILTER_BY_PROTOCOL.to_ne_bytes()[..])]);
        let filter = [nested(CTA_TUPLE_ORIG, &protocol), nested(CTA_FILTER, &by_protocol)].concat();
        let scan = |family| self.scan(family, &filter, &mut visit);
        [libc::AF_INET, libc::AF_INET6].into_iter().try_for_each(scan).context(CANNOT_READ)
    }

    /// By the tuple of either direction.
    pub fn find(&self, tuple: &Tuple) -> io::Result<Option<KernelFlow>> {
        match self.0.get(request(tuple, 0, Vec::new(), ConntrackMessage::Get)) {
            Ok(found) => Ok(found.and_then(read)),
            Err(error) => tolerate_absence(error).map(|()| None),
        }
    }

    /// The flow's backend, if the flow has had no answer.
    pub fn awaited_backend(&self, original: &Tuple) -> io::Result<Option<AddrPort>> {
        Ok(self.find(original)?.filter(|flow| !flow.is_answered).map(|flow| flow.reply.source()))
    }

    /// Makes a TCP flow liberal, and has it forget what is acknowledged. Returns whether the flow is still there.
    pub fn loosen(&self, flow: &KernelFlow, seconds_left: Option<u32>) -> io::Result<bool> {
        self.edit(flow, None, [BE_LIBERAL, LOOSENED_MASK], seconds_left)
    }

    /// The next SYN with the flow's tuple then gets a new entry.
    pub fn close(&self, flow: &KernelFlow, seconds_left: u32) -> io::Result<()> {
        self.edit(flow, Some(TCP_CLOSE), [CLOSE_INIT, CLOSE_INIT], Some(seconds_left)).map(drop)
    }

    pub fn reopen(&self, flow: &KernelFlow, seconds_left: u32) -> io::Result<()> {
        self.edit(flow, Some(TCP_ESTABLISHED), [0, CLOSE_INIT], Some(seconds_left)).map(drop)
    }

    /// `flags` is a value and its mask, for both directions.
    fn edit(
        &self,
        flow: &KernelFlow,
        state: Option<u8>,
        flags: [u8; 2],
        seconds_left: Option<u32>,
    ) -> io::Result<bool> {
        // The crate cannot make these flags.
        let mut fields = encode_attributes(CTA_PROTOINFO_TCP_FLAGS.map(|kind| (kind, &flags[..])));
        fields.extend(state.into_iter().flat_map(|state| encode_attributes([(CTA_PROTOINFO_TCP_STATE, &[state][..])])));
        let fields = DefaultNla::new(CTA_PROTOINFO | NLA_F_NESTED, nested(CTA_PROTOINFO_TCP, &fields));
        let changes =
            [ConntrackAttribute::Other(fields)].into_iter().chain(seconds_left.map(ConntrackAttribute::CtaTimeout));
        match self.0.change(request(&flow.original, flow.zone, changes.collect(), ConntrackMessage::New), 0) {
            Ok(()) => Ok(true),
            Err(error) => tolerate_absence(error).map(|()| false),
        }
    }

    /// The crate cannot write a filter.
    fn scan(&self, family: i32, filter: &[u8], mut visit: impl FnMut(KernelFlow)) -> io::Result<()> {
        let request = Raw { kind: IPCTNL_MSG_CT_GET, payload: [&[family as u8, 0, 0, 0], filter].concat() };
        self.0.visit(request, |found| read(found).into_iter().for_each(&mut visit))
    }

    pub fn delete(&self, original: &Tuple, zone: u16) -> io::Result<()> {
        self.0.change(request(original, zone, Vec::new(), ConntrackMessage::Delete), 0).or_else(tolerate_absence)
    }
}

fn nested(kind: u16, inner: &[u8]) -> Vec<u8> {
    encode_attributes([(kind | NLA_F_NESTED, inner)])
}

fn tolerate_absence(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn read(message: NetfilterMessage) -> Option<KernelFlow> {
    let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = &message.inner else { return None };
    let (mut original, mut reply, mut seconds_left) = (None, None, 0);
    let (mut tcp_state, mut status, mut zone) = (None, Status::empty(), [0; 2]);
    let (mut tcp_flags, mut has_helper) = ([0; 2], false);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => original = tuple(parts),
            ConntrackAttribute::CtaTupleReply(parts) => reply = tuple(parts),
            ConntrackAttribute::CtaTimeout(seconds) => seconds_left = *seconds,
            ConntrackAttribute::CtaStatus(bits) => status = *bits,
            ConntrackAttribute::CtaProtoInfo(parts) => {
                parts.iter().flat_map(tcp_fields).for_each(|field| match field {
                    ProtoInfoTCP::State(state) => tcp_state = Some(*state),
                    ProtoInfoTCP::OriginalFlags(found) => tcp_flags[0] = found.flags,
                    ProtoInfoTCP::ReplyFlags(found) => tcp_flags[1] = found.flags,
                    _ => {}
                })
            }
            ConntrackAttribute::Other(other) if other.kind() & !NLA_F_NESTED == CTA_HELP => has_helper = true,
            ConntrackAttribute::Other(other) if other.kind() == CTA_ZONE && other.value_len() == zone.len() => {
                other.emit_value(&mut zone);
            }
            _ => {}
        }
    }
    let (is_answered, is_dnat) = (status.contains(Status::SeenReply), status.contains(Status::DstNat));
    let zone = u16::from_be_bytes(zone);
    let (original, reply, has_helper) = (original?, reply?, has_helper || status.contains(Status::SeqAdjust));
    let flow =
        KernelFlow { original, reply, seconds_left, tcp_state, is_answered, has_helper, tcp_flags, is_dnat, zone };
    // In that zone, the firewall has only judged a SYN. shunt's own conntrack has the flow.
    (zone != DSR_ZONE).then_some(flow)
}

fn tcp_fields(part: &ProtoInfo) -> &[ProtoInfoTCP] {
    if let ProtoInfo::TCP(fields) = part { fields } else { &[] }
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

/// About one flow.
fn request(
    original: &Tuple,
    zone: u16,
    more: Vec<ConntrackAttribute>,
    kind: fn(Vec<ConntrackAttribute>) -> ConntrackMessage,
) -> NetfilterMessage {
    let addresses = vec![IPTuple::SourceAddress(original.src.into()), IPTuple::DestinationAddress(original.dst.into())];
    let ports = vec![
        ProtoTuple::Protocol(original.proto.0.into()),
        ProtoTuple::SourcePort(original.src_port.number()),
        ProtoTuple::DestinationPort(original.dst_port.number()),
    ];
    let key = ConntrackAttribute::CtaTupleOrig(vec![conntrack::Tuple::Ip(addresses), conntrack::Tuple::Proto(ports)]);
    let family = if original.dst.is_v4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    // A kernel without zones refuses the attribute.
    let zone = (zone != 0).then(|| ConntrackAttribute::Other(DefaultNla::new(CTA_ZONE, zone.to_be_bytes().into())));
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), kind([key].into_iter().chain(zone).chain(more).collect()))
}
