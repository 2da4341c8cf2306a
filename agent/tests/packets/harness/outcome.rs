//! What the programs made of a packet.

use shunt_common::{netfilter::Directive, report::Reason};

use super::{Read, read};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// On to the stack, or out of the device.
    Pass,
    Drop,
    /// A test run does not say where to.
    Redirect,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub verdict: Verdict,
    /// The destination, then the source.
    pub macs: [[u8; 6]; 2],
    pub packet: Vec<u8>,
    /// The drop counters that rose.
    pub reasons: Vec<Reason>,
    /// The priority that it leaves with.
    pub directive: Directive,
    pub is_changed: bool,
    #[allow(dead_code, reason = "the benchmark reads it")]
    pub nanos: u32,
}

impl Outcome {
    #[track_caller]
    pub fn read(&self) -> Read {
        assert_ne!(self.verdict, Verdict::Drop, "{:?}", self.reasons);
        read(&self.packet).unwrap_or_else(|error| panic!("{error}: {}", hex(&self.packet)))
    }

    #[track_caller]
    pub fn assert_is(&self, verdict: Verdict, packet: &[u8]) {
        assert_eq!((self.verdict, &self.reasons[..]), (verdict, &[][..]));
        assert!(self.packet == packet, "\n     got {}\nexpected {}", hex(&self.packet), hex(packet));
    }

    /// It went on as it came, counted for `reasons`.
    #[track_caller]
    pub fn assert_untouched(&self, reasons: &[Reason]) {
        self.assert_directed(Directive(0), reasons);
    }

    /// The same, but for its priority.
    #[track_caller]
    pub fn assert_directed(&self, directive: Directive, reasons: &[Reason]) {
        assert_eq!((self.verdict, &self.reasons[..]), (Verdict::Pass, reasons), "{}", hex(&self.packet));
        assert!(!self.is_changed, "it became {}", hex(&self.packet));
        assert!(self.directive == directive, "its priority is {:x?}, not {directive:x?}", self.directive);
    }

    #[track_caller]
    pub fn assert_dropped(&self, reason: Reason) {
        assert_eq!((self.verdict, &self.reasons[..]), (Verdict::Drop, &[reason][..]));
    }

    /// The answer that the packet was turned into.
    #[track_caller]
    pub fn rejection(&self, reason: Reason) -> Read {
        assert_eq!((self.verdict, &self.reasons[..]), (Verdict::Redirect, &[reason][..]));
        self.read()
    }
}

pub fn hex(bytes: &[u8]) -> String {
    let word = |word: &[u8]| word.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    bytes.chunks(4).map(word).collect::<Vec<_>>().join(" ")
}
