//! The store's format: files one after another, with no compression, so that a sandbox has only to write them.
//!
//! A record is a byte for its kind, a mode in two, the length of a name in two and that of a body in eight, and then the
//! name and the body. `packs.py` is the other end.

use std::io;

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
