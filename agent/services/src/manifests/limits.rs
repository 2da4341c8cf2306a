//! How large a manifest may be. `docs/limits.md` has these figures too.

pub const LARGEST_FILE: u64 = 512 << 20;
pub const DEEPEST: usize = 100;
/// Keys count too. A full EndpointSlice from a cluster has about 40,000.
pub const MOST_VALUES: usize = 1_000_000;
/// The parser keeps each of these, in some 170 bytes, until the document ends.
pub const MOST_ANCHORED_VALUES: usize = 100_000;
const MOST_ALIASED_BYTES: usize = 16 << 20;

pub fn too_large() -> String {
    format!("it is larger than the limit of {} MiB; split it into several files", LARGEST_FILE >> 20)
}

pub fn too_deep() -> String {
    format!("values are nested deeper than the limit of {DEEPEST} levels")
}

pub fn too_many_values() -> String {
    format!("this object has more values than the limit of {MOST_VALUES}")
}

pub fn too_many_aliased_values() -> String {
    format!("aliases add more values to this document than the limit of {MOST_VALUES}")
}

pub fn too_many_anchored_values() -> String {
    format!("this document's anchors hold more values than the limit of {MOST_ANCHORED_VALUES}")
}

/// What is left to spend on one file.
pub struct Budget {
    /// Each value costs no more than the text that it takes up, so only aliases can use this up.
    bytes: usize,
    /// In the objects that are in memory now.
    values: usize,
}

impl Budget {
    pub fn new(text: &str) -> Self {
        Self { bytes: text.len() + MOST_ALIASED_BYTES, values: 0 }
    }

    pub fn spend_value(&mut self, depth: usize) -> Result<(), String> {
        self.values += 1;
        if self.values > MOST_VALUES {
            return Err(too_many_values());
        }
        if depth > DEEPEST {
            return Err(too_deep());
        }
        self.spend(1)
    }

    /// Beyond the cost of the value that it is.
    pub fn spend_text(&mut self, text: &str) -> Result<(), String> {
        self.spend(text.len().saturating_sub(1))
    }

    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        let too_much = || format!("aliases add more to this file than the limit of {} MiB", MOST_ALIASED_BYTES >> 20);
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(too_much)?;
        Ok(())
    }

    pub fn values_held(&self) -> usize {
        self.values
    }

    /// Says that an object was dropped, which leaves this many values.
    pub fn release_to(&mut self, values: usize) {
        self.values = values;
    }
}
