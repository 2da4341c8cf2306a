//! The images of the cluster's other pods. Their layers are plain, since an emulated processor is slow to decompress.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    arch::Arch,
    archive::Tar,
    guest,
    image::{self, Layer},
    shell::{self, Run},
};

/// An image of one static program.
pub fn of_program(arch: Arch, name: &str, program: &Path, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut files = Tar::new();
    files.program("program", &fs::read(program)?)?;
    pack(arch, name, json!({ "Entrypoint": ([&["/program"], arguments].concat()) }), &files.finish()?)
}

/// As Kubernetes' own: kube-proxy, and Debian's builds of the programs that it runs.
pub fn kube_proxy(arch: Arch) -> Result<PathBuf> {
    let program = shell::which("kube-proxy").context("kube-proxy is missing")?;
    let version = shell::command(&program).arg("--version").read()?;
    let folder = guest::cached(&format!("kube-proxy-{}", arch.go_name()), &version, |scratch, made| {
        let root = guest::unpack_root(scratch, arch, &["ipset"])?;
        fs::create_dir_all(root.join("usr/local/bin"))?;
        fs::copy(&program, root.join("usr/local/bin/kube-proxy"))?;
        let mut files = tar::Builder::new(Vec::new());
        files.mode(tar::HeaderMode::Deterministic);
        files.follow_symlinks(false);
        files.append_dir_all("", &root)?;
        let config = json!({ "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"] });
        Ok(fs::write(made.join("image.tar"), pack(arch, "kube-proxy", config, &files.into_inner()?)?)?)
    })?;
    Ok(folder.join("image.tar"))
}

fn pack(arch: Arch, name: &str, config: Value, files: &[u8]) -> Result<Vec<u8>> {
    image::pack(arch, &format!("localhost/{name}:1"), config, files, Layer::Plain)
}
