//! How a pack is kept and sent: in blocks, each compressed by itself with zstd.
//!
//! A block is the length of its payload, the length of its content and a CRC-32, in four bytes each, and then the payload.
//! Where the two lengths are equal, the payload is the content. A pack ends with an empty block, which is not sent.
//! `blocks.py` is the other end.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes};
use flate2::Crc;

/// The length of an empty block.
pub const HEADER_BYTES: usize = 12;
const MAX_CONTENT_BYTES: usize = 1024 * 1024;
/// A pack is made once and sent often. The next levels take much longer and save almost nothing.
const LEVEL: i32 = 6;

/// How a sandbox is sent blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// As they are kept. An engine takes longer to carry a byte than the sandbox takes to decompress one.
    Zstd,
    /// Decompressed by the worker, for a sandbox that has no libzstd.
    Identity,
}

fn header(payload: &[u8], content_bytes: usize) -> Vec<u8> {
    let lengths = [payload.len(), content_bytes].map(|length| (length as u32).to_be_bytes());
    let mut checksum = Crc::new();
    checksum.update(lengths.as_flattened());
    checksum.update(payload);
    [lengths.as_flattened(), &checksum.sum().to_be_bytes()].concat()
}

/// `content`, which is at most a mebibyte, as one block that is not compressed.
pub fn uncompressed(content: &[u8]) -> Bytes {
    [&header(content, content.len()), content].concat().into()
}

/// The next block of `pack`, or `None` at its end. One that is not as it was written is an error.
pub fn read(pack: &mut impl Read, encoding: Encoding) -> io::Result<Option<Bytes>> {
    let mut block = vec![0; HEADER_BYTES];
    pack.read_exact(&mut block)?;
    let mut lengths = block.as_slice();
    let (payload_bytes, content_bytes) = (lengths.get_u32() as usize, lengths.get_u32() as usize);
    if payload_bytes > MAX_CONTENT_BYTES || content_bytes > MAX_CONTENT_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    block.resize(HEADER_BYTES + payload_bytes, 0);
    let (kept_header, payload) = block.split_at_mut(HEADER_BYTES);
    pack.read_exact(payload)?;
    if *kept_header != header(payload, content_bytes) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    if encoding == Encoding::Identity && payload_bytes != content_bytes {
        return Ok(Some(uncompressed(&zstd::bulk::decompress(payload, content_bytes)?)));
    }
    Ok((content_bytes > 0).then(|| block.into()))
}

/// Turns what it is given into blocks.
pub struct Writer<W> {
    pack: W,
    compressor: zstd::bulk::Compressor<'static>,
    content: Vec<u8>,
    /// How much more it takes, since a small archive can hold any amount.
    room: u64,
}

impl<W: Write> Writer<W> {
    /// It fails once it has been given more than `max_bytes`.
    pub fn new(pack: W, max_bytes: u64) -> io::Result<Self> {
        let compressor = zstd::bulk::Compressor::new(LEVEL)?;
        Ok(Self { pack, compressor, content: Vec::new(), room: max_bytes })
    }

    /// Ends the pack.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        self.pack.write_all(&uncompressed(&[]))?;
        Ok(self.pack)
    }
}

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (taken, _) = bytes.split_at(bytes.len().min(MAX_CONTENT_BYTES - self.content.len()));
        self.room = self.room.checked_sub(taken.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        self.content.extend_from_slice(taken);
        if self.content.len() == MAX_CONTENT_BYTES {
            self.flush()?;
        }
        Ok(taken.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.content.is_empty() {
            return Ok(());
        }
        let compressed = self.compressor.compress(&self.content)?;
        let payload =
            if compressed.len() < self.content.len() { &compressed } else { &self.content };
        self.pack.write_all(&header(payload, self.content.len()))?;
        self.pack.write_all(payload)?;
        self.content.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pack_of(content: &[u8]) -> Vec<u8> {
        let mut writer = Writer::new(Vec::new(), u64::MAX).unwrap();
        writer.write_all(content).unwrap();
        writer.finish().unwrap()
    }

    fn blocks_of(mut pack: &[u8], encoding: Encoding) -> io::Result<Vec<Bytes>> {
        std::iter::from_fn(|| read(&mut pack, encoding).transpose()).collect()
    }

    #[test]
    fn content_is_cut_into_blocks_and_one_that_would_not_shrink_is_left_as_it_is() {
        let full = vec![7; MAX_CONTENT_BYTES];
        let pack = pack_of(&[&full[..], b"end"].concat());

        let as_kept = blocks_of(&pack, Encoding::Zstd).unwrap();

        assert!(as_kept[0].len() < 100);
        assert_eq!(as_kept[1..], [uncompressed(b"end")]);
        assert_eq!(
            blocks_of(&pack, Encoding::Identity).unwrap(),
            [uncompressed(&full), uncompressed(b"end")]
        );
    }

    #[test]
    fn a_pack_that_is_cut_anywhere_or_has_any_bit_changed_is_refused() {
        let pack = pack_of(&[7; 1000]);

        for length in 0..pack.len() {
            assert!(blocks_of(&pack[..length], Encoding::Zstd).is_err(), "{length}");
        }
        for bit in 0..8 * pack.len() {
            let mut changed = pack.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(blocks_of(&changed, Encoding::Zstd).is_err(), "{bit}");
        }
    }
}
