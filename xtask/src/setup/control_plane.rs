//! Kubernetes' programs: from PATH if they are new enough, else from conda-forge, else from their own releases.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use anyhow::{Context, Result, ensure};

use super::{conda, download};
use crate::{
    arch::Arch,
    archive,
    shell::{self, Run},
};

const KUBERNETES_VERSION: &str = "1.34.3";
/// The first with node hints switched on.
const OLDEST_KUBERNETES: (u32, u32) = (1, 34);
const ETCD_RELEASE: &str = "v3.6.5";
const COREDNS_VERSION: &str = "1.12.1";
const HELM_RELEASE: &str = "v3.19.0";

#[derive(Clone, Copy)]
pub struct Tool {
    name: &'static str,
    /// Empty for a program that runs only in a guest. Its version is unknown, so PATH's copy is never used.
    version_args: &'static [&'static str],
    oldest: (u32, u32),
    project: Project,
}

#[derive(Clone, Copy)]
enum Project {
    Kubernetes { conda_package: &'static str },
    Etcd,
    Helm,
    CoreDns,
}

pub const HELM: Tool =
    Tool { name: "helm", version_args: &["version", "--short"], oldest: (3, 12), project: Project::Helm };

pub const ALL: &[Tool] = &[
    Tool { name: "etcd", version_args: &["--version"], oldest: (3, 4), project: Project::Etcd },
    Tool::kubernetes("kube-apiserver", &["--version"], "kubernetes-server"),
    Tool::kubernetes("kube-proxy", &["--version"], "kubernetes-node"),
    Tool::kubernetes("kubectl", &["version", "--client"], "kubernetes-client"),
    HELM,
];

pub const CLUSTER: &[Tool] = &[
    Tool::kubernetes("kube-controller-manager", &["--version"], "kubernetes-server"),
    Tool::kubernetes("kube-scheduler", &["--version"], "kubernetes-server"),
    Tool::kubernetes("kubeadm", &["version", "--output=short"], "kubernetes-node"),
    Tool::kubernetes("kubelet", &[], "kubernetes-node"),
    Tool { name: "coredns", version_args: &[], oldest: (1, 8), project: Project::CoreDns },
];

pub fn ensure(tools: &[Tool]) -> Result<()> {
    for tool in tools {
        if let Err(lack) = tool.check() {
            shell::step(lack);
            tool.install().and_then(|()| tool.check()).with_context(|| {
                let ((major, minor), folder) = (tool.oldest, shell::tools_dir());
                format!("cannot install {}: put version {major}.{minor} or later in {}", tool.name, folder.display())
            })?;
        }
    }
    Ok(())
}

impl Tool {
    const fn kubernetes(
        name: &'static str,
        version_args: &'static [&'static str],
        conda_package: &'static str,
    ) -> Self {
        Self { name, version_args, oldest: OLDEST_KUBERNETES, project: Project::Kubernetes { conda_package } }
    }

    fn check(&self) -> Result<()> {
        if self.version_args.is_empty() {
            ensure!(shell::tools_dir().join(self.name).exists(), "{} is missing", self.name);
            return Ok(());
        }
        let path = shell::which(self.name).with_context(|| format!("{} is missing", self.name))?;
        let said = shell::command(&path).args(self.version_args).read()?;
        let (major, minor) =
            version_in(&said).with_context(|| format!("{} does not tell its version", path.display()))?;
        ensure!((major, minor) >= self.oldest, "{} is too old, at {major}.{minor}", path.display());
        Ok(())
    }

    fn install(&self) -> Result<()> {
        let program = self.fetch_from_conda().or_else(|error| {
            eprintln!("{error:#}; trying {}'s own release", self.name);
            self.fetch_release()
        })?;
        shell::link_tool(self.name, &program)
    }

    fn fetch_from_conda(&self) -> Result<PathBuf> {
        let package = match self.project {
            Project::Kubernetes { conda_package } => format!("{conda_package}={KUBERNETES_VERSION}"),
            Project::Etcd => "etcd".to_owned(),
            Project::Helm => "kubernetes-helm".to_owned(),
            Project::CoreDns => "coredns".to_owned(),
        };
        Ok(conda::install(&package, &[])?.join("bin").join(self.name))
    }

    fn fetch_release(&self) -> Result<PathBuf> {
        let (name, arch) = (self.name, Arch::host()?.go_name());
        let (url, checksums) = match self.project {
            Project::Kubernetes { .. } => {
                let url = format!("https://dl.k8s.io/release/v{KUBERNETES_VERSION}/bin/linux/{arch}/{name}");
                (url.clone(), format!("{url}.sha256"))
            }
            Project::Etcd => {
                let release = format!("https://github.com/etcd-io/etcd/releases/download/{ETCD_RELEASE}");
                (format!("{release}/etcd-{ETCD_RELEASE}-linux-{arch}.tar.gz"), format!("{release}/SHA256SUMS"))
            }
            Project::Helm => {
                let url = format!("https://get.helm.sh/helm-{HELM_RELEASE}-linux-{arch}.tar.gz");
                (url.clone(), format!("{url}.sha256sum"))
            }
            Project::CoreDns => {
                let release = format!("https://github.com/coredns/coredns/releases/download/v{COREDNS_VERSION}");
                let url = format!("{release}/coredns_{COREDNS_VERSION}_linux_{arch}.tgz");
                (url.clone(), format!("{url}.sha256"))
            }
        };
        let folder = shell::cache_dir().join("releases");
        fs::create_dir_all(&folder)?;
        let program = folder.join(name);
        download::verified(&url, &checksums, &program)?;
        if url.ends_with("gz") {
            fs::write(&program, archive::extract(&fs::read(&program)?, name)?)?;
        }
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
        Ok(program)
    }
}

/// The first major and minor version that `text` names.
fn version_in(text: &str) -> Option<(u32, u32)> {
    text.split_whitespace().find_map(|word| {
        let mut numbers = word.trim_start_matches('v').split(['.', '+', '-']).map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_tools_version() {
        assert_eq!(version_in("etcd Version: 3.4.16\nGo Version: go1.16.4"), Some((3, 4)));
        assert_eq!(version_in("Kubernetes v1.34.3-dirty"), Some((1, 34)));
        assert_eq!(version_in("v4.2+g0646808"), Some((4, 2)));
        assert_eq!(version_in("unknown flag"), None);
    }
}
