//! A VPN's devices, on kernels that have no VPN driver.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsRawFd,
    thread,
};

use shunt_lab::*;

/// Joins two hosts by a `tun0` each, with these addresses, until the result is dropped.
pub fn join(hosts: [(&Host, Addresses); 2]) -> [Undo; 2] {
    let ends = hosts.map(|(host, addresses)| tun(host, addresses));
    for direction in [[0, 1], [1, 0]] {
        let [mut from, mut to] = direction.map(|end| ends[end].try_clone().unwrap());
        thread::spawn(move || {
            let mut packet = [0; 2000];
            while let Ok(length) = from.read(&mut packet) {
                let _ = to.write(&packet[..length]);
            }
        });
    }
    // Deleting a device fails its reader, which ends that thread.
    hosts.map(|(host, _)| host.temporarily("", "ip link del tun0"))
}

/// Makes a TUN device, which has no Ethernet header, as WireGuard's have none.
fn tun(host: &Host, addresses: Addresses) -> File {
    let device = host.enter(|| File::options().read(true).write(true).open("/dev/net/tun").expect("/dev/net/tun"));
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..4].copy_from_slice(b"tun0");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the request is as large as the `ifreq` that this ioctl reads and writes.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(status, 0, "TUNSETIFF: {}", std::io::Error::last_os_error());
    host.run(&format!(
        "ip link set tun0 mtu 1420 up; ip addr add {}/24 dev tun0; ip addr add {}/64 dev tun0 nodad",
        addresses.v4, addresses.v6
    ));
    device
}
