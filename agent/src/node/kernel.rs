//! Whether the kernel is one that shunt supports.

use anyhow::Result;
use nix::sys::utsname::uname;

const OLDEST: (u32, u32) = (6, 1);
/// Before this version, aya attaches to a cgroup with no link. Such a program would outlive a failed start.
const OLDEST_WITH_LINKS: (u32, u32) = (5, 7);

pub struct Kernel {
    pub release: String,
    build: String,
}

impl Kernel {
    pub fn running() -> Result<Self> {
        let name = uname()?;
        Ok(Self { release: name.release().to_string_lossy().into(), build: name.version().to_string_lossy().into() })
    }

    /// The programs keep a packet's state for each CPU, which another packet could overwrite on such a kernel.
    pub fn is_realtime(&self) -> bool {
        self.build.split(' ').any(|word| word == "PREEMPT_RT")
    }

    /// A distribution may have given an older kernel all that the programs need.
    pub fn is_old(&self) -> bool {
        self.is_before(OLDEST)
    }

    /// Whether the programs may be loaded, to see if they work.
    pub fn is_safe_to_try(&self) -> bool {
        !self.is_realtime() && !self.is_before(OLDEST_WITH_LINKS)
    }

    fn is_before(&self, wanted: (u32, u32)) -> bool {
        let mut numbers = self.release.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok());
        numbers.next().zip(numbers.next()).is_some_and(|version| version < wanted)
    }

    /// Why it is not supported, and what to do.
    pub fn objection(&self) -> Option<String> {
        let release = &self.release;
        if self.is_realtime() {
            Some(format!(
                "Linux {release} is a PREEMPT_RT kernel, which shunt does not support: boot a kernel without \
                 PREEMPT_RT, or keep kube-proxy on this node"
            ))
        } else if self.is_old() {
            Some(format!(
                "Linux {release} is older than 6.1, the oldest that shunt supports: upgrade the kernel, or keep \
                 kube-proxy on this node"
            ))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel(release: &str, build: &str) -> Kernel {
        Kernel { release: release.into(), build: build.into() }
    }

    #[test]
    fn releases_compare_by_number() {
        let releases = ["5.15.0-91-generic", "6.0", "6.1.0-18-amd64", "6.12.1+rpt", "10.0-rc1", "custom"];
        assert_eq!(releases.map(|release| kernel(release, "").is_old()), [true, true, false, false, false, false]);
    }

    #[test]
    fn only_full_preemption_is_refused() {
        let objection = |build| kernel("6.1.0-18-amd64", build).objection();
        assert_eq!(objection("#1 SMP PREEMPT_DYNAMIC Debian 6.1.76-1 (2024-02-01)"), None);
        let refusal = objection("#1 SMP PREEMPT_RT Debian 6.1.76-1 (2024-02-01)").unwrap();
        assert!(refusal.starts_with("Linux 6.1.0-18-amd64 is a PREEMPT_RT kernel"), "{refusal}");
    }
}
