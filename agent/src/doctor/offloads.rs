//! A device's offloads, as `ethtool -k` lists them. The layouts are those of `linux/ethtool.h`.

use std::{io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

const GET_STRINGS: u32 = 0x1b;
const GET_FEATURES: u32 = 0x3a;
const FEATURE_NAMES: u32 = 4;
/// Each block has four words for 32 features, and the third says which are active.
const BLOCK_WORDS: usize = 4;
const NAME_WORDS: usize = 8;

/// The names of those that are on.
pub fn active(device: &str) -> io::Result<Vec<String>> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let ask = |head: &[u32], room: usize| {
        let mut words = [head, &vec![0; room]].concat();
        let mut ifr_name = [0; libc::IFNAMSIZ];
        ifr_name.iter_mut().zip(device.bytes().take(libc::IFNAMSIZ - 1)).for_each(|(to, from)| *to = from as _);
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() };
        // SAFETY: the kernel writes as many blocks as the head asks for, or one name for each feature, and each call
        // below leaves room for that.
        let result =
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut libc::ifreq { ifr_name, ifr_ifru }) };
        if result == 0 { Ok(words) } else { Err(io::Error::last_os_error()) }
    };
    let count = ask(&[GET_FEATURES, 0], 0)?[1];
    let blocks = ask(&[GET_FEATURES, count], count as usize * BLOCK_WORDS)?.split_off(2);
    let names = ask(&[GET_STRINGS, FEATURE_NAMES, 0], count as usize * 32 * NAME_WORDS)?.split_off(3);
    let is_active = |index: usize| blocks[index / 32 * BLOCK_WORDS + 2] >> (index % 32) & 1 == 1;
    let name = |words| String::from_utf8_lossy(bytemuck::cast_slice(words)).trim_end_matches('\0').to_owned();
    Ok(names
        .chunks(NAME_WORDS)
        .enumerate()
        .filter(|(index, _)| is_active(*index))
        .map(|(_, words)| name(words))
        .collect())
}
