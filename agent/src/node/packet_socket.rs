//! `AF_PACKET` sockets.

use std::{io, os::fd::AsRawFd};

use nix::sys::socket::{self, LinkAddr, SockaddrLike};
use socket2::Socket;

/// The socket then sends by this device, and hears its frames of `ether_type`; none if that is zero.
pub fn bind(socket: &Socket, ifindex: u32, ether_type: u16) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ether_type.to_be(),
        sll_ifindex: ifindex.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer is to a whole `sockaddr_ll`.
    let address = unsafe { LinkAddr::from_raw((&raw const address).cast(), None) };
    Ok(socket::bind(socket.as_raw_fd(), &address.ok_or(io::ErrorKind::InvalidInput)?)?)
}
