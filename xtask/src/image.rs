//! Writes an OCI image, with no container engine: one layer that holds the static binary.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use crate::{
    arch::Arch,
    archive::{self, Tar},
    artifacts, build, shell,
};

pub const DEFAULT_NAME: &str = concat!("localhost/shunt:", env!("CARGO_PKG_VERSION"));

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

#[derive(Args)]
pub struct Options {
    /// [default: this machine's]
    #[arg(long)]
    arch: Option<Arch>,
    /// The name that the image has once imported
    #[arg(long, value_name = "REPOSITORY:TAG", default_value = DEFAULT_NAME)]
    name: String,
    /// Pack this statically linked binary, and build none
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Write the image's files into a folder instead
    #[arg(long, value_name = "DIR")]
    unpack_to: Option<PathBuf>,
}

pub fn run(options: Options) -> Result<()> {
    let arch = options.arch.map_or_else(Arch::host, Ok)?;
    let binary = options.binary.map_or_else(|| build::static_agent(arch, build::Profile::Release), Ok)?;
    match options.unpack_to {
        Some(folder) => Ok(tar::Archive::new(&layer(arch, &binary)?[..]).unpack(folder)?),
        None => write(arch, &binary, &options.name).map(|image| println!("{}", image.display())),
    }
}

/// Returns the path of an archive that containerd, podman, skopeo and `docker load` all read.
pub fn write(arch: Arch, binary: &Path, name: &str) -> Result<PathBuf> {
    artifacts::save(&format!("{}.oci.tar", artifacts::stem(arch)), &of_agent(arch, binary, name)?)
}

pub fn of_agent(arch: Arch, binary: &Path, name: &str) -> Result<Vec<u8>> {
    let config = json!({
        "Env": ["PATH=/usr/local/bin"],
        "Entrypoint": ["/usr/local/bin/shunt"],
        "Cmd": ["run"],
        "Labels": {
            "org.opencontainers.image.title": "shunt",
            "org.opencontainers.image.version": env!("CARGO_PKG_VERSION"),
            "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
        },
    });
    pack(arch, name, config, &layer(arch, binary)?, Layer::Gzip)
}

/// How an image holds its layer.
pub enum Layer {
    Plain,
    Gzip,
}

/// An image whose only layer is the tar archive `files`. `config` says how a container starts.
pub fn pack(arch: Arch, name: &str, config: Value, files: &[u8], form: Layer) -> Result<Vec<u8>> {
    let tag = name.rsplit_once(':').map(|(_, tag)| tag).filter(|tag| !tag.is_empty() && !tag.contains('/'));
    let tag = tag.with_context(|| format!("the image's name needs a tag, as in {DEFAULT_NAME}"))?;
    let config = json!({
        "architecture": arch.go_name(),
        "os": "linux",
        "config": config,
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", archive::sha256(files))] },
    });

    let mut image = Tar::new();
    image.folder("blobs")?;
    image.folder("blobs/sha256")?;
    let (layer, layer_path) = match form {
        Layer::Plain => add_blob(&mut image, "application/vnd.oci.image.layer.v1.tar", files)?,
        Layer::Gzip => add_blob(&mut image, "application/vnd.oci.image.layer.v1.tar+gzip", &archive::gzip(files)?)?,
    };
    let (config, config_path) = add_blob(&mut image, "application/vnd.oci.image.config.v1+json", &bytes(&config))?;
    let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer] });
    let (mut manifest, _) = add_blob(&mut image, MANIFEST_TYPE, &bytes(&manifest))?;
    manifest["platform"] = json!({ "architecture": arch.go_name(), "os": "linux" });
    manifest["annotations"] = json!({ "io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag });
    image.file("index.json", &bytes(&json!({ "schemaVersion": 2, "manifests": [manifest] })))?;
    image.file("oci-layout", &bytes(&json!({ "imageLayoutVersion": "1.0.0" })))?;
    // Docker's own index.
    image.file(
        "manifest.json",
        &bytes(&json!([{ "Config": config_path, "RepoTags": [name], "Layers": [layer_path] }])),
    )?;
    image.finish()
}

/// Returns the blob's descriptor, and its path.
fn add_blob(image: &mut Tar, media_type: &str, content: &[u8]) -> Result<(Value, String)> {
    let digest = archive::sha256(content);
    let path = format!("blobs/sha256/{digest}");
    image.file(&path, content)?;
    Ok((json!({ "mediaType": media_type, "digest": format!("sha256:{digest}"), "size": content.len() }), path))
}

fn bytes(json: &Value) -> Vec<u8> {
    json.to_string().into_bytes()
}

fn layer(arch: Arch, binary: &Path) -> Result<Vec<u8>> {
    shell::step(format!("Packing the {} image", arch.go_name()));
    let program = fs::read(binary).with_context(|| format!("cannot read {}", binary.display()))?;
    check_runs_alone(arch, &program).with_context(|| format!("{} cannot run in the image", binary.display()))?;
    let mut layer = Tar::new();
    for folder in ["licenses", "usr", "usr/local", "usr/local/bin"] {
        layer.folder(folder)?;
    }
    artifacts::add_licences(&mut layer, "licenses")?;
    layer.program("usr/local/bin/shunt", &program)?;
    // Where kubeadm's DaemonSet looks for it.
    layer.symlink("usr/local/bin/kube-proxy", "shunt")?;
    layer.finish()
}

fn check_runs_alone(arch: Arch, program: &[u8]) -> Result<()> {
    let elf = elf::ElfBytes::<elf::endian::LittleEndian>::minimal_parse(program).context("it is not an ELF program")?;
    let machine = match arch {
        Arch::Amd64 => elf::abi::EM_X86_64,
        Arch::Arm64 => elf::abi::EM_AARCH64,
    };
    ensure!(elf.ehdr.e_machine == machine, "it is not for {}", arch.go_name());
    let needs_loader = elf.segments().into_iter().flatten().any(|segment| segment.p_type == elf::abi::PT_INTERP);
    ensure!(!needs_loader, "it is dynamically linked, and the image has no libraries");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_that_could_not_start_is_refused() {
        let this_test = fs::read(std::env::current_exe().unwrap()).unwrap();
        let mut refusals =
            [Arch::Amd64, Arch::Arm64].map(|arch| check_runs_alone(arch, &this_test).unwrap_err().to_string());
        refusals.sort();
        assert!(refusals[0].contains("dynamically linked") && refusals[1].contains("not for"), "{refusals:?}");
    }
}
