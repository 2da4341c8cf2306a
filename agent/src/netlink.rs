//! Blocking netlink requests.

use std::{convert::Infallible, io};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};
use nix::sys::socket::{setsockopt, sockopt::SndBufForce};
use socket2::{SockFilter, SockRef};

pub struct Netlink(Socket);

impl Netlink {
    /// Talks to the network namespace that this thread is in now.
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Has the kernel dump only what matches a request's attributes.
    pub fn filter_dumps(&self) -> io::Result<()> {
        self.0.set_netlink_get_strict_chk(true)
    }

    /// Sends a request, and waits for the kernel's verdict.
    pub fn change(&self, request: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        // The verdict is the only answer, and is the same in every protocol.
        self.exchange(request, NLM_F_ACK | flags, |_: Raw| {})
    }

    /// What the kernel names as the sender of the changes that this socket asks for.
    pub fn port_id(&self) -> io::Result<u32> {
        let mut address = SocketAddr::new(0, 0);
        self.0.get_address(&mut address).map(|()| address.port_number())
    }

    /// Sends the requests in one write, as an nftables transaction must be. Fails with the first error.
    pub fn transact<T: NetlinkSerializable>(&self, requests: impl IntoIterator<Item = (T, u16)>) -> io::Result<()> {
        let bytes: Vec<u8> = requests.into_iter().flat_map(|(request, flags)| encode(request, flags)).collect();
        // The kernel adds its own overhead to this. Without the capability, most transactions still fit.
        let _ = setsockopt(&self.0, SndBufForce, &bytes.len().max(1 << 20));
        self.0.send(&bytes, 0)?;
        // It has answered by now. Nothing may be left for the next request to find.
        let (mut result, mut answer) = (Ok(()), [0; 20]);
        loop {
            let code = match self.0.recv(&mut &mut answer[..], libc::MSG_DONTWAIT) {
                Ok(_) => -bytemuck::pod_read_unaligned::<i32>(&answer[16..]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return result,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => libc::ENOBUFS,
                Err(error) => return Err(error),
            };
            result = result.and(if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) });
        }
    }

    /// Sends a request that has one answer.
    pub fn get<T: NetlinkSerializable + NetlinkDeserializable>(&self, request: T) -> io::Result<Option<T>> {
        let mut answer = None;
        self.exchange(request, NLM_F_ACK, |item| answer = Some(item)).map(|()| answer)
    }

    /// Shows `visit` each item of a dump. Fails with `Interrupted` if the items changed meanwhile.
    pub fn visit<R: NetlinkDeserializable>(
        &self,
        request: impl NetlinkSerializable,
        visit: impl FnMut(R),
    ) -> io::Result<()> {
        self.exchange(request, NLM_F_DUMP, visit)
    }

    /// A consistent dump.
    pub fn list<T: NetlinkSerializable + NetlinkDeserializable + Clone>(&self, request: T) -> io::Result<Vec<T>> {
        for _ in 0..20 {
            let mut items = Vec::new();
            match self.visit(request.clone(), |item| items.push(item)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|()| items),
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }

    fn exchange<R: NetlinkDeserializable>(
        &self,
        request: impl NetlinkSerializable,
        flags: u16,
        visit: impl FnMut(R),
    ) -> io::Result<()> {
        self.0.send(&encode(request, flags), 0)?;
        self.receive(visit)
    }

    fn receive<R: NetlinkDeserializable>(&self, mut visit: impl FnMut(R)) -> io::Result<()> {
        let (mut bytes, mut was_interrupted) = (Vec::with_capacity(32 << 10), false);
        loop {
            bytes.clear();
            self.0.recv(&mut bytes, 0)?;
            let mut rest = &bytes[..];
            while let Ok(buffer) = NetlinkBuffer::new_checked(&rest) {
                was_interrupted |= buffer.flags() & NLM_F_DUMP_INTR != 0;
                let length = (buffer.length() as usize).next_multiple_of(4);
                match NetlinkMessage::deserialize(rest).map(|message| message.payload) {
                    Ok(NetlinkPayload::InnerMessage(item)) => visit(item),
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => return Err(error.to_io()),
                    Ok(NetlinkPayload::Done(done)) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    Ok(NetlinkPayload::Done(_)) if was_interrupted => return Err(io::ErrorKind::Interrupted.into()),
                    Ok(NetlinkPayload::Done(_) | NetlinkPayload::Error(_)) => return Ok(()),
                    Ok(_) => {}
                    Err(error) => tracing::warn!("skipping a netlink message: {error}"),
                }
                rest = rest.get(length..).unwrap_or_default();
            }
        }
    }
}

fn encode(request: impl NetlinkSerializable, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// A socket that hears these multicast groups, and never blocks.
pub fn subscribe(protocol: isize, groups: &[u32]) -> io::Result<Socket> {
    let mut socket = Socket::new(protocol)?;
    socket.bind_auto()?;
    socket.set_non_blocking(true)?;
    groups.iter().try_for_each(|&group| socket.add_membership(group))?;
    Ok(socket)
}

/// Keeps the events that this sender causes from the socket.
pub fn ignore_sender(socket: &Socket, port_id: u32) -> io::Result<()> {
    const SENDER_AT: u32 = 12;
    let step = |code: u32, if_not, operand| SockFilter::new(code as u16, 0, if_not, operand);
    SockRef::from(socket).attach_filter(&[
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, SENDER_AT),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, port_id.to_be()),
        step(libc::BPF_RET | libc::BPF_K, 0, 0),
        step(libc::BPF_RET | libc::BPF_K, 0, u32::MAX),
    ])
}

/// Shows `visit` the events that have arrived. Returns whether those were all.
pub fn read_events(socket: &Socket, mut visit: impl FnMut(Raw)) -> bool {
    let (mut bytes, mut is_complete) = (Vec::with_capacity(32 << 10), true);
    loop {
        bytes.clear();
        match socket.recv(&mut bytes, 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => is_complete = false,
            Err(error) => return is_complete && error.kind() == io::ErrorKind::WouldBlock,
            Ok(_) => {}
        }
        let mut rest = &bytes[..];
        while let Ok(event) = NetlinkBuffer::new_checked(&rest) {
            visit(Raw { kind: event.message_type(), payload: event.payload().into() });
            rest = rest.get((event.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Discards what has arrived. Events only say to look again, so an overrun loses nothing.
pub fn discard_events(socket: &Socket) {
    while socket.recv(&mut &mut [0; 64][..], 0).is_ok() {}
}

/// Whether the kernel was built without what was asked for.
pub fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EPROTONOSUPPORT | libc::EAFNOSUPPORT | libc::EOPNOTSUPP))
}

/// A message as bytes, for what the netlink crates do not model, or would not give back unchanged.
#[derive(Clone, Debug)]
pub struct Raw {
    pub kind: u16,
    pub payload: Vec<u8>,
}

impl NetlinkSerializable for Raw {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for Raw {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self { kind: header.message_type, payload: payload.to_vec() })
    }
}

/// The kind and value of each attribute.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(Result::ok).filter_map(|found| {
        let (kind, end) = (found.kind(), usize::from(found.length()));
        Some((kind, found.into_inner().get(4..end)?))
    })
}

pub fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(found, value)| (found == kind).then_some(value))
}

pub fn u32_attribute(bytes: &[u8], kind: u16) -> Option<u32> {
    attribute(bytes, kind)?.first_chunk().copied().map(u32::from_ne_bytes)
}

pub fn encode_attributes<'a>(attributes: impl IntoIterator<Item = (u16, &'a [u8])>) -> Vec<u8> {
    let mut bytes = Vec::new();
    attributes.into_iter().for_each(|(kind, value)| append_attribute(&mut bytes, kind, |out| out.extend(value)));
    bytes
}

/// Adds an attribute, whose value `fill` adds. Nested ones need no buffer of their own.
pub fn append_attribute(out: &mut Vec<u8>, kind: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([[0; 2], kind.to_ne_bytes()].as_flattened());
    fill(out);
    let length = (out.len() - start) as u16;
    out[start..][..2].copy_from_slice(&length.to_ne_bytes());
    out.resize(out.len().next_multiple_of(4), 0);
}

/// Up to the first zero byte.
pub fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
