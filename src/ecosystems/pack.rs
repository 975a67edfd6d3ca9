//! What a pack holds: files one after another, so that a sandbox has only to write them.
//!
//! A record is a byte for its kind, a mode in two, the length of a name in two and that of a body in eight, and then the
//! name and the body. `packs.py` is the other end.

use std::io::{self, BufReader, Read, Seek};

use bytes::Buf;

const HEADER_BYTES: usize = 13;
/// Making a file takes about as long as writing this much.
const BYTES_OF_A_FILE: u64 = 64 * 1024;

/// What a record tells its reader to do.
#[derive(Debug, Clone, Copy)]
#[repr(u8)]
pub enum Record {
    /// Write this file, with the mode that the umask leaves.
    File = b'F',
    /// Write the bytecode of this module. Its header has the source's CRC-32 in the place of its time.
    Bytecode = b'B',
    /// Make this folder, and write what follows into it.
    Stage = b'D',
    /// Look in this folder too for the modules that bytecode is of.
    Search = b'P',
    /// Succeed.
    End = b'E',
    /// Fail, since there is nothing to write after all.
    Quit = b'Q',
}

impl Record {
    /// All of a record but its body, which has `size` bytes.
    pub fn header(self, mode: u16, name: &str, size: u64) -> io::Result<Vec<u8>> {
        let length = u16::try_from(name.len()).map_err(|_| io::ErrorKind::InvalidFilename)?;
        let fields: [&[u8]; 5] = [
            &[self as u8],
            &mode.to_be_bytes(),
            &length.to_be_bytes(),
            &size.to_be_bytes(),
            name.as_bytes(),
        ];
        Ok(fields.concat())
    }
}

/// The start of the record at which half of the work of writing `pack` has been done.
pub fn halfway(pack: impl Read + Seek) -> io::Result<u64> {
    let mut pack = BufReader::new(pack);
    let (_, all) = pass_over(&mut pack, u64::MAX)?;
    Ok(pass_over(&mut pack, all / 2)?.0)
}

/// The bytes and the work of the first records, up to `enough` work.
fn pass_over(pack: &mut BufReader<impl Read + Seek>, enough: u64) -> io::Result<(u64, u64)> {
    let length = pack.seek(io::SeekFrom::End(0))?;
    pack.rewind()?;
    let (mut bytes, mut work) = (0, 0);
    while bytes < length && work < enough {
        let mut header = [0; HEADER_BYTES];
        pack.read_exact(&mut header)?;
        let mut fields = header.as_slice();
        fields.advance(3);
        let rest = u64::from(fields.get_u16()).saturating_add(fields.get_u64());
        if rest > length - bytes - HEADER_BYTES as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        pack.seek_relative(rest as i64)?;
        bytes += HEADER_BYTES as u64 + rest;
        work += BYTES_OF_A_FILE + rest;
    }
    Ok((bytes, work))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pack_is_halved_between_records_unless_one_is_cut_short() {
        let record =
            |size| [Record::File.header(0, "a", size as u64).unwrap(), vec![0; size]].concat();
        let mut pack = [record(200_000), record(0), record(0), record(0)].concat();
        assert_eq!(halfway(io::Cursor::new(&pack)).unwrap(), 200_014);

        pack.pop();

        assert!(halfway(io::Cursor::new(&pack)).is_err());
    }
}
