//! The hashes that registries give for their files.

use std::io::{self, Read};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// From the weakest to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Algorithm {
    Md5,
    /// Only npm's oldest packages have nothing better.
    Sha1,
    Sha256,
    Sha384,
    Sha512,
}

/// Each algorithm's name, and the bytes in its hash.
const ALGORITHMS: [(Algorithm, &str, usize); 5] = [
    (Algorithm::Md5, "md5", 16),
    (Algorithm::Sha1, "sha1", 20),
    (Algorithm::Sha256, "sha256", 32),
    (Algorithm::Sha384, "sha384", 48),
    (Algorithm::Sha512, "sha512", 64),
];

/// A hash, shown as `algorithm:hex`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest {
    algorithm: Algorithm,
    bytes: Vec<u8>,
}

impl Digest {
    fn new(name: &str, bytes: Vec<u8>) -> Option<Self> {
        let (algorithm, ..) = ALGORITHMS
            .iter()
            .find(|(_, known, length)| *known == name && *length == bytes.len())?;
        Some(Self { algorithm: *algorithm, bytes })
    }

    /// Reads a hash in hexadecimal.
    pub fn from_hex(algorithm: &str, value: &str) -> Option<Self> {
        Self::new(algorithm, hex::decode(value).ok()?)
    }

    /// Reads the strongest hash of a subresource-integrity string.
    pub fn from_integrity(integrity: &str) -> Option<Self> {
        let parse = |entry: &str| {
            let (algorithm, value) = entry.split_once('-')?;
            Self::new(algorithm, STANDARD.decode(value).ok()?)
        };
        integrity.split_whitespace().filter_map(parse).max_by_key(|digest| digest.algorithm)
    }

    /// The SHA-256 of what `reader` gives.
    pub fn sha256_of(reader: impl Read) -> io::Result<Self> {
        Ok(Self { algorithm: Algorithm::Sha256, bytes: hash::<sha2::Sha256>(reader)? })
    }

    /// Whether this is the hash of what `reader` gives.
    pub fn matches(&self, reader: impl Read) -> io::Result<bool> {
        Ok(self.like(reader)? == *self)
    }

    /// The hash of what `reader` gives, by the same algorithm.
    pub fn like(&self, reader: impl Read) -> io::Result<Self> {
        let found = match self.algorithm {
            Algorithm::Md5 => hash::<md5::Md5>(reader),
            Algorithm::Sha1 => hash::<sha1::Sha1>(reader),
            Algorithm::Sha256 => hash::<sha2::Sha256>(reader),
            Algorithm::Sha384 => hash::<sha2::Sha384>(reader),
            Algorithm::Sha512 => hash::<sha2::Sha512>(reader),
        };
        Ok(Self { algorithm: self.algorithm, bytes: found? })
    }

    /// The name of its algorithm.
    pub fn algorithm(&self) -> &'static str {
        ALGORITHMS
            .iter()
            .find(|(algorithm, ..)| *algorithm == self.algorithm)
            .map_or("", |(_, name, _)| name)
    }

    /// Its value in hexadecimal.
    pub fn hex(&self) -> String {
        hex::encode(&self.bytes)
    }

    /// The algorithm and the hexadecimal value, with `separator` between them.
    pub fn joined_by(&self, separator: char) -> String {
        format!("{}{separator}{}", self.algorithm(), self.hex())
    }

    /// The hash as a subresource-integrity string.
    pub fn integrity(&self) -> String {
        format!("{}-{}", self.algorithm(), STANDARD.encode(&self.bytes))
    }
}

fn hash<H: sha2::Digest>(mut reader: impl Read) -> io::Result<Vec<u8>> {
    let mut hasher = H::new();
    let mut chunk = vec![0; 128 * 1024];
    while let count @ 1.. = reader.read(&mut chunk)? {
        hasher.update(chunk.get(..count).unwrap_or_default());
    }
    Ok(hasher.finalize().to_vec())
}

impl std::fmt::Display for Digest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.joined_by(':'))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.split_once(':')
            .and_then(|(algorithm, value)| Self::from_hex(algorithm, value))
            .ok_or("not a hash")
    }
}
