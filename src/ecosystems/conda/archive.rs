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
        // A sparse member's holes take no room in the archive.
        let is_wanted = entry.path()?.ends_with(path) && entry.header().entry_type().is_file();
        if is_wanted && io::copy(&mut entry, member)? == entry.size() {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparse_member_is_not_written() {
        let mut header = tar::Header::new_gnu();
        header.set_path("bin/tool").unwrap();
        header.set_entry_type(tar::EntryType::GNUSparse);
        header.set_size(0);
        let fields = header.as_gnu_mut().unwrap();
        fields.set_real_size(2 * MAX_UNPACKED_BYTES);
        fields.sparse[0].set_offset(2 * MAX_UNPACKED_BYTES);
        fields.sparse[0].set_length(0);
        header.set_cksum();
        let mut written = Vec::new();

        let result = extract_from_tar(header.as_bytes().as_slice(), "bin/tool", &mut written);

        assert_eq!(written.len(), 0);
        assert!(result.unwrap_err().to_string().starts_with("it has no bin/tool"));
    }
}
