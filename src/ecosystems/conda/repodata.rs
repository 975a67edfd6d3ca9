//! `repodata.json`, a channel's list of all its packages for one platform: cut into entries, and joined again.
//!
//! An entry is the JSON of a list: the platform's folder, the file's name and its record. A filtered page has a line for
//! each record that is left: its folder, a space, and its key and value as the list has them.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};

use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::spec::Filename;
use crate::ecosystems::registry::{Catalogue, List, Platform};
use crate::text::pattern;

const NOARCH: &str = "noarch";
/// Each key that has records, and how the names of their files end.
const SECTIONS: [(&str, &str); 2] = [("packages", ".tar.bz2"), ("packages.conda", ".conda")];
/// A real record has a few kilobytes. The limit also holds for all else between two records.
const MAX_RECORD_BYTES: usize = 8 * 1024 * 1024;
/// After decompression. The largest real list has a few hundred megabytes.
const MAX_LIST_BYTES: u64 = 4 * 1024 * 1024 * 1024;
const BUFFER_BYTES: usize = 256 * 1024;
/// The largest window that zstd takes unless it is told otherwise.
pub(super) const ZSTD_COST: u64 = 128 * 1024 * 1024;

pub(super) struct Repodata;

/// The channel's folder for a sandbox, or with no sandbox, for one like this machine.
fn folder_for(platform: &Platform) -> String {
    match platform.get("machine").map_or(std::env::consts::ARCH, String::as_str) {
        machine @ ("aarch64" | "ppc64le" | "s390x" | "riscv64") => format!("linux-{machine}"),
        _ => "linux-64".into(),
    }
}

impl Catalogue for Repodata {
    fn lists(&self, platform: &Platform) -> Vec<List> {
        let list = |folder: &str| List {
            paths: vec![format!("{folder}/repodata.json.zst"), format!("{folder}/repodata.json")],
            is_required: folder == NOARCH,
        };
        vec![list(&folder_for(platform)), list(NOARCH)]
    }

    fn split_cost(&self) -> u64 {
        ZSTD_COST + 3 * MAX_RECORD_BYTES as u64
    }

    fn split(
        &self,
        path: &str,
        file: &mut dyn Read,
        keep: &mut dyn FnMut(&str, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let json: Box<dyn Read> = if path.ends_with(".zst") {
            Box::new(zstd::Decoder::new(file)?)
        } else {
            Box::new(file)
        };
        let room = Cell::new(MAX_RECORD_BYTES);
        let reader = BufReader::with_capacity(
            BUFFER_BYTES,
            Metered { inner: json.take(MAX_LIST_BYTES), room: &room },
        );
        let folder = path.split('/').next().unwrap_or_default();
        let mut splitter =
            Splitter { folder, keep, room: &room, fault: None, is_in_section: false };
        let mut input = serde_json::Deserializer::from_reader(reader);
        let read = splitter.deserialize(&mut input).and_then(|()| input.end());
        splitter.fault.map_or_else(|| Ok(read?), Err)
    }

    fn is_asked_for(&self, path: &str) -> bool {
        pattern!(r"^/[a-z0-9_-]+/\w*repodata[\w.]*$").is_match(path)
    }

    fn content_type(&self, path: &str) -> Option<&'static str> {
        path.ends_with("/repodata.json").then_some("application/json")
    }

    fn join(
        &self,
        path: &str,
        pages: &dyn Fn() -> Box<dyn Read>,
        list: &mut dyn Write,
    ) -> io::Result<()> {
        let folder = path.split('/').nth(1).unwrap_or_default();
        write!(list, r#"{{"info":{{"subdir":"{folder}"}},"repodata_version":1"#)?;
        for (section, ending) in SECTIONS {
            write!(list, r#","{section}":{{"#)?;
            let mut separator = "";
            for line in BufReader::with_capacity(BUFFER_BYTES, pages()).lines() {
                let line = line?;
                let record = line.strip_prefix(folder).and_then(|rest| rest.strip_prefix(' '));
                let is_of_section = |record: &&str| {
                    record.split('"').nth(1).is_some_and(|key| key.ends_with(ending))
                };
                if let Some(record) = record.filter(is_of_section) {
                    write!(list, "{separator}{record}")?;
                    separator = ",";
                }
            }
            list.write_all(b"}")?;
        }
        list.write_all(b"}")
    }
}

/// Fails once more than `room` has been read, so that no one value can take any amount of memory.
struct Metered<'a, R> {
    inner: R,
    room: &'a Cell<usize>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let room = self.room.get().checked_sub(count);
        self.room.set(room.ok_or_else(|| io::Error::other("it has a record of over 8 MiB"))?);
        Ok(count)
    }
}

/// Visits the whole list, and then each of its sections.
struct Splitter<'a> {
    folder: &'a str,
    keep: &'a mut dyn FnMut(&str, &[u8]) -> io::Result<()>,
    room: &'a Cell<usize>,
    /// How `keep` has failed, which serde would turn into text.
    fault: Option<io::Error>,
    is_in_section: bool,
}

impl<'de> DeserializeSeed<'de> for &mut Splitter<'_> {
    type Value = ();

    fn deserialize<D: serde::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for &mut Splitter<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a channel's packages")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<(), A::Error> {
        while let Some(key) = input.next_key::<String>()? {
            if self.is_in_section {
                self.add(&key, &input.next_value::<Box<RawValue>>()?).map_err(|fault| {
                    self.fault = Some(fault);
                    Error::custom("stopped")
                })?;
            } else if SECTIONS.iter().any(|(section, _)| *section == key) {
                self.is_in_section = true;
                input.next_value_seed(&mut *self)?;
                self.is_in_section = false;
            } else {
                input.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

impl Splitter<'_> {
    /// Only a record that is kept, and so counted, makes room for more.
    fn add(&mut self, filename: &str, record: &RawValue) -> io::Result<()> {
        let Some(Filename { name, .. }) = Filename::parse(filename) else { return Ok(()) };
        self.room.set(MAX_RECORD_BYTES);
        let entry = format!(r#"["{}","{filename}",{}]"#, self.folder, record.get());
        (self.keep)(&name.to_ascii_lowercase(), entry.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(list: &str) -> io::Result<Vec<(String, String)>> {
        let mut entries = Vec::new();
        Repodata.split("noarch/repodata.json", &mut list.as_bytes(), &mut |name, entry| {
            entries.push((name.to_owned(), String::from_utf8_lossy(entry).into_owned()));
            Ok(())
        })?;
        Ok(entries)
    }

    #[test]
    fn only_records_under_a_files_name_are_kept() {
        let list = r#"{"info": {"packages": 1}, "packages": {"../a-1-0.tar.bz2": {}},
                       "packages.conda": {"r-b-1-0.conda": {"x": 1}}, "removed": ["c-1-0.conda"]}"#;

        assert_eq!(
            split(list).unwrap(),
            [("r-b".into(), r#"["noarch","r-b-1-0.conda",{"x": 1}]"#.into())]
        );
    }

    #[test]
    fn a_list_that_is_cut_short_or_has_a_huge_value_is_refused() {
        let huge = format!(r#"{{"packages": {{"a-1-0.tar.bz2": "{}"}}}}"#, "x".repeat(9 << 20));

        assert!(split(r#"{"packages": {"a-1-0.tar.bz2": {}"#).is_err() && split("<html>").is_err());
        assert!(split(&huge).unwrap_err().to_string().contains("over 8 MiB"));
    }
}
