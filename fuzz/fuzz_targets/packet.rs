//! The packet parser reads any bytes as etherparse does, whether or not they are in one piece.

#![no_main]

mod stages;

use stages::Bytes;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for is_v6 in [false, true] {
        let [linear, scattered] = [true, false].map(|is_linear| Bytes { bytes, is_v6, is_linear }.parse());
        assert_eq!(linear.as_ref().map(stages::summary), scattered.as_ref().map(stages::summary));
        linear.iter().for_each(|packet| stages::check(packet, bytes));
    }
});
