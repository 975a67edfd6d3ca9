//! A file of entries that can be found by a package's name: the index of an export of advisories, or of a catalogue.
//!
//! It has the entries, then a row for each, sorted by a hash of its package's name, then a footer.
//! Every part has a checksum, since a damaged index must not pass for one that knows of no advisory.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use bytes::{Buf, BufMut};
use sha2::{Digest, Sha256};

/// Fifty times the largest real export.
const MAX_ROWS: usize = 10_000_000;
/// A name's hash, and the start, the length and the checksum of an entry.
const ROW_BYTES: usize = 32;
/// The source's fingerprint, the number of rows and their checksum.
const FOOTER_BYTES: usize = 24;

type Row = [u8; ROW_BYTES];

/// What tells one package's name, or one state of a source, from another.
pub type Fingerprint = [u8; 16];

pub fn fingerprint(text: &str) -> Fingerprint {
    Sha256::digest(text).first_chunk().copied().unwrap_or_default()
}

fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

fn damaged() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Writes an index. It holds only the rows in memory.
pub struct Writer<'a> {
    file: BufWriter<&'a File>,
    length: u64,
    rows: Vec<Row>,
}

impl<'a> Writer<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file: BufWriter::with_capacity(256 * 1024, file), length: 0, rows: Vec::new() }
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= MAX_ROWS
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn add(&mut self, name: &str, json: &[u8]) -> io::Result<()> {
        let mut row = [0; ROW_BYTES];
        let mut fields = row.as_mut_slice();
        fields.put_slice(&fingerprint(name));
        fields.put_u64(self.length);
        fields.put_u32(json.len() as u32);
        fields.put_u32(checksum(json));
        self.rows.push(row);
        self.length += json.len() as u64;
        self.file.write_all(json)
    }

    pub fn finish(mut self, source: Fingerprint) -> io::Result<()> {
        self.rows.sort_unstable();
        let rows = self.rows.as_flattened();
        let mut footer = source.to_vec();
        footer.put_u32(self.rows.len() as u32);
        footer.put_u32(checksum(rows));
        self.file.write_all(rows)?;
        self.file.write_all(&footer)?;
        self.file.flush()
    }
}

/// An open index. Its methods block.
pub struct Table {
    file: File,
    rows: Vec<Row>,
}

impl Table {
    /// Fails unless `file` is a whole index of the `source`.
    pub fn open(file: File, source: Fingerprint) -> io::Result<Self> {
        let before = |end: u64, bytes: usize| end.checked_sub(bytes as u64).ok_or_else(damaged);
        let mut footer = [0; FOOTER_BYTES];
        let end = before(file.metadata()?.len(), FOOTER_BYTES)?;
        file.read_exact_at(&mut footer, end)?;
        let mut fields = footer.strip_prefix(&source).ok_or_else(damaged)?;
        let count = fields.get_u32() as usize;
        let sum = fields.get_u32();
        let start = before(end, count * ROW_BYTES)?;
        let mut rows = vec![[0; ROW_BYTES]; count.min(MAX_ROWS)];
        file.read_exact_at(rows.as_flattened_mut(), start)?;
        (checksum(rows.as_flattened()) == sum).then_some(Self { file, rows }).ok_or_else(damaged)
    }

    /// The start, the length and the checksum of each entry of `name`.
    fn rows(&self, name: &str) -> impl Iterator<Item = (u64, u32, u32)> {
        let key = fingerprint(name);
        let first = self.rows.partition_point(|row| row.as_slice() < key.as_slice());
        self.rows.iter().skip(first).map_while(move |row| {
            let mut fields = row.strip_prefix(&key)?;
            Some((fields.get_u64(), fields.get_u32(), fields.get_u32()))
        })
    }

    /// The bytes that [`Self::read`] would give. It does not block.
    pub fn size(&self, name: &str) -> u64 {
        self.rows(name).map(|(_, length, _)| u64::from(length)).sum()
    }

    /// The entries of `name`.
    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut all = Vec::new();
        for (start, length, sum) in self.rows(name) {
            let mut json = vec![0; length as usize];
            self.file.read_exact_at(&mut json, start)?;
            if checksum(&json) != sum {
                return Err(damaged());
            }
            all.append(&mut json);
        }
        Ok(all)
    }
}
