//! A package's file, in either of conda's formats.

use std::io::{self, Read, Write};

use crate::ecosystems::registry::Content;

/// How far into an archive its member is looked for. micromamba has under 20 MiB.
pub(super) const MAX_UNPACKED_BYTES: u64 = 64 * 1024 * 1024;

/// Writes the member at `path` of the package that is called `filename`.
pub(super) fn extract(
    filename: &str,
    content: &mut dyn Content,
    path: &str,
    member: &mut dyn Write,
) -> io::Result<()> {
    let Some(stem) = filename.strip_suffix(".conda") else {
        return extract_from_tar(bzip2::read::MultiBzDecoder::new(content), path, member);
    };
    let mut outer = zip::ZipArchive::new(content)?;
    let inner = outer.by_name(&format!("pkg-{stem}.tar.zst"))?;
    extract_from_tar(zstd::Decoder::new(inner)?, path, member)
}

fn extract_from_tar(tar: impl Read, path: &str, member: &mut dyn Write) -> io::Result<()> {
    for entry in tar::Archive::new(tar.take(MAX_UNPACKED_BYTES)).entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with(path) && io::copy(&mut entry, member)? == entry.size() {
            return Ok(());
        }
    }
    Err(io::Error::other(format!("it has no {path} in its first 64 MiB")))
}

/// A `.tar.bz2` that has `members`, by their paths.
pub(super) fn pack(members: &[(&str, String)]) -> io::Result<Vec<u8>> {
    let packed = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    let mut archive = tar::Builder::new(packed);
    for (path, content) in members {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, path, content.as_bytes())?;
    }
    archive.into_inner()?.finish()
}
