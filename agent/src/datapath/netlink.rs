//! Blocking netlink requests.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, SocketAddr};

pub struct Netlink(Socket);

impl Netlink {
    /// Talks to the network namespace that this thread is in now.
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Sends a request, and waits for the kernel's verdict.
    pub fn change(&self, request: impl NetlinkSerializable, flags: u16) -> io::Result<()> {
        // The verdict is the only answer, and is the same in every protocol.
        self.exchange(request, NLM_F_ACK | flags, |_: RouteNetlinkMessage| {})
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
        mut visit: impl FnMut(R),
    ) -> io::Result<()> {
        let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(request));
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;

        let mut was_interrupted = false;
        bytes.reserve(32 << 10);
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
