//! The hash behind every id that must outlive the agent.

use ring::digest;

/// The same everywhere and always. It is cryptographic so that no tenant can choose a name that takes another's id.
pub fn stable_hash(parts: &[&str]) -> u64 {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0]);
    }
    hash.finish().as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes)
}
