//! One address type for both families, so that maps and programs are written once.

use core::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use bytemuck::{Pod, Zeroable};

const V4_PREFIX: u64 = 0xffff_0000;

/// An IPv6 address, or an IPv4 address in its v4-mapped form.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Addr {
    pub head: u64,
    pub tail: u64,
}

impl Addr {
    pub const ZERO: Self = Self { head: 0, tail: 0 };
    pub const LOCALHOST: Self = Self::v4(u32::from_ne_bytes([127, 0, 0, 1]));

    /// A source that no host has, and that the default route covers: 192.0.0.8 (RFC 7600), or 100::1 (RFC 6666).
    #[inline(always)]
    pub const fn dummy(v6: bool) -> Self {
        if v6 { Self { head: 1, tail: 1 << 56 } } else { Self::v4(u32::from_ne_bytes([192, 0, 0, 8])) }
    }

    #[inline(always)]
    pub const fn v4(raw: u32) -> Self {
        Self { head: 0, tail: V4_PREFIX | (raw as u64) << 32 }
    }

    #[inline(always)]
    pub const fn v6([a, b, c, d]: [u32; 4]) -> Self {
        Self { head: a as u64 | (b as u64) << 32, tail: c as u64 | (d as u64) << 32 }
    }

    #[inline(always)]
    pub const fn words(&self) -> [u32; 4] {
        [self.head as u32, (self.head >> 32) as u32, self.tail as u32, self.last_word()]
    }

    /// The whole of an IPv4 address.
    #[inline(always)]
    pub const fn last_word(&self) -> u32 {
        (self.tail >> 32) as u32
    }

    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.head | (self.tail as u32 as u64 ^ V4_PREFIX) == 0
    }

    /// `0.0.0.0` or `::`, whichever is of this address's family.
    #[inline(always)]
    pub const fn unspecified(&self) -> Self {
        if self.is_v4() { Self::v4(0) } else { Self::ZERO }
    }

    #[inline(always)]
    pub const fn is_unspecified(&self) -> bool {
        self.head == 0 && (self.tail == 0 || self.tail == V4_PREFIX)
    }

    #[inline(always)]
    pub const fn is_loopback(&self) -> bool {
        self.head == 0 && (self.tail & 0xff_ffff_ffff == V4_PREFIX | 127 << 32 || self.tail == 1 << 56)
    }

    /// One host's address, which an error may be sent to.
    #[inline(always)]
    pub const fn is_unicast(&self) -> bool {
        let multicast = if self.is_v4() { self.last_word() as u8 >= 224 } else { self.head as u8 == 0xff };
        !multicast && !self.is_unspecified()
    }
}

impl From<IpAddr> for Addr {
    fn from(ip: IpAddr) -> Self {
        bytemuck::cast(match ip {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

impl From<Addr> for IpAddr {
    fn from(addr: Addr) -> Self {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(addr)).to_canonical()
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&IpAddr::from(*self), f)
    }
}

/// A port in network byte order.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Port(pub u16);

impl Port {
    #[inline(always)]
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    #[must_use]
    pub const fn xor(self, bits: Self) -> Self {
        Self(self.0 ^ bits.0)
    }

    #[inline(always)]
    pub const fn number(self) -> u16 {
        u16::from_be(self.0)
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.number(), f)
    }
}

/// An address and a port.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialOrd, Ord, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct AddrPort {
    pub addr: Addr,
    pub port: Port,
    _pad16: u16,
    _pad32: u32,
}

impl AddrPort {
    #[inline(always)]
    pub const fn new(addr: Addr, port: Port) -> Self {
        Self { addr, port, _pad16: 0, _pad32: 0 }
    }
}

impl From<SocketAddr> for AddrPort {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip().into(), Port::new(address.port()))
    }
}

impl From<AddrPort> for SocketAddr {
    fn from(address: AddrPort) -> Self {
        Self::new(address.addr.into(), address.port.number())
    }
}

impl fmt::Debug for AddrPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&SocketAddr::from(*self), f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_agree_with_the_standard_library() {
        let samples = [
            "0.0.0.0",
            "::",
            "127.0.0.1",
            "127.9.9.9",
            "::1",
            "1.0.0.127",
            "10.96.0.1",
            "224.0.0.1",
            "ff02::1",
            "fd00::1",
            "100::",
            "::100",
        ];
        for text in samples {
            let ip: IpAddr = text.parse().unwrap();
            let addr = Addr::from(ip);
            assert_eq!(IpAddr::from(addr), ip);
            assert_eq!(Addr::v6(addr.words()), addr);
            assert_eq!(addr.is_v4(), ip.is_ipv4(), "{text}");
            assert_eq!(addr.is_loopback(), ip.is_loopback(), "{text}");
            assert_eq!(addr.is_unspecified(), ip.is_unspecified(), "{text}");
            assert_eq!(addr.is_unicast(), !ip.is_multicast() && !ip.is_unspecified(), "{text}");
        }
    }
}
