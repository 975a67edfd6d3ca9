//! Wheels, as the store keeps them.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufReader, Read, Write};

use zip::ZipArchive;

use super::metadata::{MAX_ZIP_BYTES, Metered};
use crate::ecosystems::pack::Record;
use crate::ecosystems::registry::Content;
use crate::ecosystems::unpacking::{Members, Unpacking};
use crate::guest::GuestProgram;
use crate::text::pattern;

/// Fewer are compiled in a moment as they are imported.
const MIN_MODULES: usize = 10;
const MAX_ENTRY_POINTS_BYTES: u64 = 1024 * 1024;
const BUFFER_BYTES: usize = 64 * 1024;

pub(super) struct Wheels;

/// A member that pip only copies.
struct Plain {
    index: usize,
    name: String,
    crc: u32,
    size: u64,
    is_program: bool,
}

/// Opens a zip file whose directory, which is held in memory, is within the limit.
fn open(content: &mut dyn Content) -> io::Result<ZipArchive<BufReader<&mut dyn Content>>> {
    ZipArchive::new(Metered { inner: BufReader::new(&mut *content), left: MAX_ZIP_BYTES })?;
    Ok(ZipArchive::new(BufReader::with_capacity(BUFFER_BYTES, content))?)
}

/// Whether pip writes the member `name` as it is and under that name. It is left to make what it will of an odd path.
fn is_plain(name: &str) -> bool {
    let is_odd =
        |part: &str| matches!(part, "" | "." | ".." | "__pycache__") || part.contains(['\\', '\0']);
    !pattern!(r"^[^/]*\.(dist-info|data)(/|$)").is_match(name) && !name.split('/').any(is_odd)
}

fn plain<R: Content>(wheel: &mut ZipArchive<R>) -> io::Result<Vec<Plain>> {
    let mut found = Vec::new();
    for index in 0..wheel.len() {
        let member = wheel.by_index_raw(index)?;
        let name = member.name()?.into_owned();
        let mode = member.unix_mode().unwrap_or_default();
        let is_program = mode & 0o170_000 == 0o100_000 && mode & 0o111 != 0;
        if is_plain(&name) {
            found.push(Plain { index, name, crc: member.crc32(), size: member.size(), is_program });
        }
    }
    Ok(found)
}

/// Copies a member that claims to have `size` bytes. Reading to its end has its CRC-32 checked.
fn copy(member: impl Read, size: u64, pack: &mut dyn Write) -> io::Result<()> {
    match io::copy(&mut member.take(size.saturating_add(1)), pack)? == size {
        true => Ok(()),
        false => Err(io::ErrorKind::InvalidData.into()),
    }
}

impl Unpacking for Wheels {
    fn compiler(&self) -> GuestProgram {
        GuestProgram("python_compiler")
    }

    fn without_bytecode(&self) -> &'static str {
        "--no-compile"
    }

    fn cost(&self, size: u64) -> u64 {
        4 * MAX_ENTRY_POINTS_BYTES + 12 * size.min(MAX_ZIP_BYTES)
    }

    fn members(&self, content: &mut dyn Content) -> io::Result<Members> {
        let mut wheel = open(content)?;
        let tops = wheel.file_names().flatten().filter_map(|name| {
            name.split_once('/')
                .map(|(top, _)| top.to_owned())
                .filter(|top| top.ends_with(".dist-info"))
        });
        let [mark] = <[String; 1]>::try_from(Vec::from_iter(BTreeSet::from_iter(tops)))
            .map_err(|_| io::ErrorKind::InvalidData)?;
        let plain = plain(&mut wheel)?;
        let modules = plain.iter().filter(|member| member.name.ends_with(".py")).count();
        Ok(Members {
            mark,
            size: plain.iter().fold(0, |size, member| member.size.saturating_add(size)),
            plain: plain.into_iter().map(|it| (it.name, it.crc, it.is_program)).collect(),
            is_worth_compiling: modules >= MIN_MODULES,
        })
    }

    fn paths(&self, content: &mut dyn Content) -> io::Result<Vec<String>> {
        let mut wheel = open(content)?;
        let mut paths = Vec::from_iter(wheel.file_names().flatten().map(String::from));
        let entry_points = pattern!(r"^[^/]+\.dist-info/entry_points\.txt$");
        if let Some(index) = paths.iter().position(|path| entry_points.is_match(path)) {
            let mut text = Vec::new();
            wheel.by_index(index)?.take(MAX_ENTRY_POINTS_BYTES).read_to_end(&mut text)?;
            let text = String::from_utf8_lossy(&text);
            // A plugin's name is taken for a command's too, which at worst saves a file needlessly.
            let names = pattern!(r"(?m)^\s*([^\s=\[]+)\s*=").captures_iter(&text);
            paths.extend(names.map(|name| format!("_.data/scripts/{}", name.extract::<1>().1[0])));
        }
        Ok(paths)
    }

    fn pack_files(&self, content: &mut dyn Content, pack: &mut dyn Write) -> io::Result<()> {
        let mut wheel = open(content)?;
        for Plain { index, name, size, is_program, .. } in plain(&mut wheel)? {
            let mode = if is_program { 0o777 } else { 0o666 };
            pack.write_all(&Record::File.header(mode, &name, size)?)?;
            copy(wheel.by_index(index)?, size, pack)?;
        }
        Ok(())
    }

    /// `compiled` is a zip file of marshalled code by its source's name, whose comment is Python's magic number.
    fn pack_bytecode(
        &self,
        content: &mut dyn Content,
        compiled: &mut dyn Content,
        pack: &mut dyn Write,
    ) -> io::Result<()> {
        let sources = plain(&mut open(content)?)?;
        let sources = HashMap::<_, _>::from_iter(sources.iter().map(|it| (it.name.as_str(), it)));
        let mut compiled = open(compiled)?;
        let magic =
            <[u8; 4]>::try_from(compiled.comment()).map_err(|_| io::ErrorKind::InvalidData)?;
        for index in 0..compiled.len() {
            let code = compiled.by_index(index)?;
            let Some(source) = sources.get(code.name()?.as_ref()) else { continue };
            let header =
                [magic, [0; 4], source.crc.to_le_bytes(), (source.size as u32).to_le_bytes()];
            let size = code.size();
            pack.write_all(&Record::Bytecode.header(
                0o666,
                &source.name,
                size.saturating_add(16),
            )?)?;
            pack.write_all(header.as_flattened())?;
            copy(code, size, pack)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    fn wheel(members: &[(&str, &str)]) -> Cursor<Vec<u8>> {
        let mut wheel = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (name, text) in members {
            wheel.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
            wheel.write_all(text.as_bytes()).unwrap();
        }
        wheel.finish().unwrap()
    }

    #[test]
    fn only_what_pip_copies_under_its_own_name_is_packed() {
        let others =
            ["a-1.dist-info/RECORD", "a-1.data/scripts/x", "../x", "/x", "a/__pycache__/b.pyc"];
        let mut wheel =
            wheel(&[&others.map(|name| (name, ""))[..], &[("a/b.py", "B = 1")]].concat());
        let mut pack = Vec::new();

        Wheels.pack_files(&mut wheel, &mut pack).unwrap();

        assert_eq!(
            pack,
            [&Record::File.header(0o666, "a/b.py", 5).unwrap()[..], b"B = 1"].concat()
        );
        assert_eq!(Wheels.members(&mut wheel).unwrap().mark, "a-1.dist-info");
    }

    #[test]
    fn a_wheels_commands_are_among_its_paths() {
        let mut wheel =
            wheel(&[("a-1.dist-info/entry_points.txt", "[console_scripts]\ngo = a:go\n")]);

        assert_eq!(Wheels.paths(&mut wheel).unwrap().last().unwrap(), "_.data/scripts/go");
    }
}
