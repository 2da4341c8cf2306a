//! What a device's driver can do with XDP. Linux says so since 6.3.

use std::io;

use netlink_sys::protocols::NETLINK_GENERIC;

use crate::netlink::{self, Netlink, Raw};

// From `linux/netdev.h`.
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_REDIRECT: u64 = 1 << 1;
const NETDEV_XDP_ACT_NDO_XMIT: u64 = 1 << 2;

/// Whether the driver can redirect frames, and send redirected ones. A veth can send only while its peer polls.
pub fn can_redirect(ifindex: u32) -> bool {
    const BOTH: u64 = NETDEV_XDP_ACT_REDIRECT | NETDEV_XDP_ACT_NDO_XMIT;
    features(ifindex).is_ok_and(|features| features & BOTH == BOTH)
}

fn features(ifindex: u32) -> io::Result<u64> {
    let netlink = Netlink::open(NETLINK_GENERIC)?;
    let ask = |family: u16, command: u8, question: (u16, &[u8]), wanted: u16| {
        let payload = [&[command, 1, 0, 0][..], &netlink::encode_attributes([question])].concat();
        let answer = netlink.get(Raw { kind: family, payload })?;
        let value = answer.as_ref().and_then(|answer| netlink::attribute(answer.payload.get(4..)?, wanted));
        io::Result::Ok(value.unwrap_or_default().to_vec())
    };
    let name = (libc::CTRL_ATTR_FAMILY_NAME as u16, &b"netdev\0"[..]);
    let family =
        ask(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, name, libc::CTRL_ATTR_FAMILY_ID as u16)?;
    let family = family.try_into().map(u16::from_ne_bytes).map_err(|_| io::ErrorKind::InvalidData)?;
    let found =
        ask(family, NETDEV_CMD_DEV_GET, (NETDEV_A_DEV_IFINDEX, &ifindex.to_ne_bytes()), NETDEV_A_DEV_XDP_FEATURES)?;
    Ok(found.try_into().map_or(0, u64::from_ne_bytes))
}
