//! The hashes that registries give for their files.

use base64::Engine;
use sha2::Digest as _;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Algorithm {
    /// Only npm's oldest packages have nothing better.
    Sha1,
    Sha256,
    Sha512,
}

/// A hash, shown as `algorithm:hex`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Digest {
    algorithm: Algorithm,
    bytes: Vec<u8>,
}

impl Digest {
    fn new(algorithm: &str, bytes: Vec<u8>) -> Option<Self> {
        let algorithm = match (algorithm, bytes.len()) {
            ("sha1", 20) => Algorithm::Sha1,
            ("sha256", 32) => Algorithm::Sha256,
            ("sha512", 64) => Algorithm::Sha512,
            _ => return None,
        };
        Some(Self { algorithm, bytes })
    }

    /// Reads a hash in hexadecimal.
    pub fn from_hex(algorithm: &str, value: &str) -> Option<Self> {
        Self::new(algorithm, hex::decode(value).ok()?)
    }

    /// Reads the strongest hash of a subresource-integrity string.
    pub fn from_integrity(integrity: &str) -> Option<Self> {
        let parse = |entry: &str| {
            let (algorithm, value) = entry.split_once('-')?;
            Self::new(algorithm, base64::engine::general_purpose::STANDARD.decode(value).ok()?)
        };
        integrity.split_whitespace().filter_map(parse).max_by_key(|digest| digest.bytes.len())
    }

    fn algorithm(&self) -> &'static str {
        match self.algorithm {
            Algorithm::Sha1 => "sha1",
            Algorithm::Sha256 => "sha256",
            Algorithm::Sha512 => "sha512",
        }
    }

    /// The algorithm and the hexadecimal value, with `separator` between them.
    pub fn joined_by(&self, separator: char) -> String {
        format!("{}{separator}{}", self.algorithm(), hex::encode(&self.bytes))
    }

    /// The hash as a subresource-integrity string.
    pub fn integrity(&self) -> String {
        format!(
            "{}-{}",
            self.algorithm(),
            base64::engine::general_purpose::STANDARD.encode(&self.bytes)
        )
    }

    /// Checks a file against this hash.
    pub fn verifier(&self) -> Verifier {
        let hasher = match self.algorithm {
            Algorithm::Sha1 => Hasher::Sha1(sha1::Sha1::new()),
            Algorithm::Sha256 => Hasher::Sha256(sha2::Sha256::new()),
            Algorithm::Sha512 => Hasher::Sha512(sha2::Sha512::new()),
        };
        Verifier { hasher, expected: self.bytes.clone() }
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.joined_by(':'))
    }
}

enum Hasher {
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
    Sha512(sha2::Sha512),
}

/// Hashes a file as it goes by.
pub struct Verifier {
    hasher: Hasher,
    expected: Vec<u8>,
}

impl Verifier {
    /// Adds the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.hasher {
            Hasher::Sha1(hasher) => hasher.update(bytes),
            Hasher::Sha256(hasher) => hasher.update(bytes),
            Hasher::Sha512(hasher) => hasher.update(bytes),
        }
    }

    /// Whether the bytes had the expected hash.
    pub fn matches(self) -> bool {
        self.expected
            == match self.hasher {
                Hasher::Sha1(hasher) => hasher.finalize().to_vec(),
                Hasher::Sha256(hasher) => hasher.finalize().to_vec(),
                Hasher::Sha512(hasher) => hasher.finalize().to_vec(),
            }
    }
}
