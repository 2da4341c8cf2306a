//! Folders packed as file systems.

use std::{fs::File, path::Path};

use anyhow::Result;

use crate::shell::{self, Run};

/// The image is sparse, so its free space costs nothing.
pub fn ext4(folder: &Path, image: &Path) -> Result<()> {
    File::create(image)?.set_len(4 << 30)?;
    let mut make = shell::command("mke2fs");
    make.args(["-q", "-t", "ext4", "-O", "^has_journal,^metadata_csum", "-d"]).arg(folder).arg(image).run()
}

pub fn initramfs(folder: &Path, image: &Path) -> Result<()> {
    let mut pack = shell::command("sh");
    pack.args(["-c", "find . | cpio --create --format=newc --owner=0:0 --quiet"]);
    pack.current_dir(folder).stdout(File::create(image)?).run()
}
