//! Whatever a datagram to the DSR port holds, what is found inside it is what its receiver will get.

#![no_main]

mod stages;

use etherparse::PacketBuilder;
use shunt_common::wire::DsrHeader;
use stages::{Bytes, geneve};

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    for is_v6 in [false, true] {
        let ip =
            if is_v6 { PacketBuilder::ipv6([1; 16], [2; 16], 64) } else { PacketBuilder::ipv4([1; 4], [2; 4], 64) };
        let mut bytes = Vec::new();
        ip.udp(50_000, 6091).write(&mut bytes, payload).unwrap();
        let end = bytes.len();
        // Ethernet may pad a frame, and the inner packet must not reach into that.
        bytes.extend([0xff; 32]);
        let frame = Bytes { bytes: &bytes, is_v6, is_linear: true };
        let mut packet = frame.parse().unwrap();
        let Some(header) = geneve::header(frame, &packet) else { continue };
        if geneve::read_inner(frame, &header, &mut packet).is_ok() {
            stages::check(&packet, &bytes[..end]);
            let stripped = Bytes { bytes: &bytes[DsrHeader::overhead(is_v6) as usize..end], ..frame };
            assert_eq!(stripped.parse().as_ref().map(stages::summary), Some(stages::summary(&packet)));
            assert_eq!((payload[12], &payload[14..16]), (1, &packet.named_backend.port.number().to_be_bytes()[..]));
        }
    }
});
