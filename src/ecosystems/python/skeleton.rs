//! A wheel without its modules. pip resolves it, removes what it replaces and makes its scripts and its
//! record, and `python_unpack.py` then writes the modules, with bytecode from the store.

use std::collections::HashSet;
use std::io::{self, BufReader, Cursor, Write};

use super::metadata::{MAX_ZIP_BYTES, Metered};
use crate::ecosystems::registry::Content;
use crate::ecosystems::tooling::Unpacking;
use crate::guest::GuestProgram;

/// With fewer, pip is as quick by itself.
const MIN_MODULES: usize = 10;
const MAX_KEPT_BYTES: u64 = 8 * 1024 * 1024;
/// `python_folders.py` has the same name.
const PENDING: &str = "AK_SANDBOX_PENDING";

pub(super) struct Wheels;

impl Unpacking for Wheels {
    fn program(&self) -> GuestProgram {
        GuestProgram("python_unpack")
    }

    fn skeleton(
        &self,
        filename: &str,
        content: &mut dyn Content,
        key: &str,
    ) -> io::Result<Option<Vec<u8>>> {
        // pip goes on importing itself after it has been replaced.
        if !filename.ends_with(".whl") || filename.starts_with("pip-") {
            return Ok(None);
        }
        let mut wheel =
            zip::ZipArchive::new(Metered { inner: BufReader::new(content), left: MAX_ZIP_BYTES })?;
        let (mut kept, mut records, mut modules) = (Vec::new(), HashSet::new(), 0);
        for (index, name) in wheel.file_names().enumerate() {
            let name = name?;
            let parts = Vec::from_iter(name.strip_suffix('/').unwrap_or(&name).split('/'));
            // pip is left to refuse a path that is not plain, or to make what it will of it.
            if parts.iter().any(|part| {
                matches!(*part, "" | "." | ".." | PENDING) || part.contains(['\\', '\0'])
            }) {
                return Ok(None);
            }
            match name.split_once('/') {
                Some((top, _)) if top.ends_with(".dist-info") => {
                    records.insert(top.to_owned());
                    kept.push(index);
                }
                Some((top, _)) if top.ends_with(".data") => kept.push(index),
                _ => modules += usize::from(name.ends_with(".py")),
            }
        }
        let (Ok([record]), MIN_MODULES..) =
            (<[String; 1]>::try_from(Vec::from_iter(records)), modules)
        else {
            return Ok(None);
        };
        let (mut skeleton, mut size) = (zip::ZipWriter::new(Cursor::new(Vec::new())), 0u64);
        for index in kept {
            let member = wheel.by_index_raw(index)?;
            size = size.saturating_add(member.compressed_size()).saturating_add(256);
            if size > MAX_KEPT_BYTES {
                return Ok(None);
            }
            skeleton.raw_copy_file(member)?;
        }
        let stored = zip::write::SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored);
        skeleton.start_file(format!("{record}/{PENDING}"), stored)?;
        skeleton.write_all(key.as_bytes())?;
        Ok(Some(skeleton.finish()?.into_inner()))
    }
}
