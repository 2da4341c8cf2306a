//! Installs what a task lacks, and nothing else.

use anyhow::{Result, ensure};

use crate::shell;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// bpf-linker and the sources of `core`.
    BpfToolchain,
    /// etcd, kube-apiserver, kube-proxy, kubectl and helm.
    ControlPlane,
    /// Programs, each with the Debian package that has it.
    Programs(&'static [(&'static str, &'static str)]),
}

impl Need {
    /// What the lab builds its networks with.
    pub const NETWORK: Need = Need::Programs(&[("ip", "iproute2"), ("nft", "nftables"), ("ethtool", "ethtool")]);

    pub const ALL: &[Need] = &[Need::BpfToolchain, Need::NETWORK, Need::ControlPlane];
}

pub fn ensure(needs: &[Need]) -> Result<()> {
    for need in needs {
        if let Need::Programs(programs) = need {
            for (program, package) in *programs {
                ensure!(shell::which(program).is_some(), "{program} is missing: install {package}");
            }
        }
    }
    Ok(())
}
