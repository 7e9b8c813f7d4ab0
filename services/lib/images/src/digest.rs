//! Content digests, whose form is checked before one becomes a path or a URL.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256, Sha512};

use crate::error::ImageError;

/// An image's identity: the digest of its configuration, such as `sha256:9f86…`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageId(pub(crate) Digest);

impl fmt::Display for ImageId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// `sha256:` or `sha512:`, and the hash in lower-case hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl Digest {
    /// The SHA-256 digest of the bytes.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(format!("sha256:{}", hex::encode(Sha256::digest(bytes))))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn algorithm(&self) -> &str {
        &self.0[.."sha256".len()]
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }

    /// Fails unless the bytes have this digest.
    pub fn verify(&self, bytes: &[u8]) -> Result<(), ImageError> {
        let mut hasher = Hasher::for_digest(self);
        hasher.update(bytes);
        self.verify_hashed(hasher)
    }

    /// Fails unless what the hasher has seen has this digest.
    pub fn verify_hashed(&self, hasher: Hasher) -> Result<(), ImageError> {
        let actual = hasher.finish();
        if actual == *self {
            return Ok(());
        }
        Err(ImageError::new(format!(
            "the content is corrupt: its digest is {actual}, not {self}; \
             push or save the image again"
        )))
    }
}

impl FromStr for Digest {
    type Err = ImageError;

    fn from_str(text: &str) -> Result<Self, ImageError> {
        let is_hex = |hex: &str| hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':') {
            Some(("sha256", hex)) if hex.len() == 64 && is_hex(hex) => Ok(Self(text.into())),
            Some(("sha512", hex)) if hex.len() == 128 && is_hex(hex) => Ok(Self(text.into())),
            _ => Err(ImageError::new(
                "a digest is sha256: and 64 lower-case hexadecimal digits, or sha512: and 128",
            )),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = ImageError;

    fn try_from(text: String) -> Result<Self, ImageError> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A hash in progress, of either algorithm.
#[derive(Clone)]
pub(crate) enum Hasher {
    Sha256(Sha256),
    Sha512(Sha512),
}

impl Hasher {
    /// A hasher of the algorithm that made `digest`.
    pub fn for_digest(digest: &Digest) -> Self {
        match digest.algorithm() {
            "sha512" => Self::Sha512(Sha512::new()),
            _ => Self::Sha256(Sha256::new()),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::Sha512(hasher) => hasher.update(bytes),
        }
    }

    fn finish(self) -> Digest {
        Digest(match self {
            Self::Sha256(hasher) => format!("sha256:{}", hex::encode(hasher.finalize())),
            Self::Sha512(hasher) => format!("sha512:{}", hex::encode(hasher.finalize())),
        })
    }
}

/// A reader that hashes what passes through it.
pub(crate) struct Verifier<'a, R> {
    reader: R,
    hasher: Hasher,
    expected: &'a Digest,
}

impl<'a, R> Verifier<'a, R> {
    pub fn new(reader: R, expected: &'a Digest) -> Self {
        Self {
            reader,
            hasher: Hasher::for_digest(expected),
            expected,
        }
    }

    /// Fails unless what has been read has the expected digest.
    pub fn finish(self) -> Result<(), ImageError> {
        self.expected.verify_hashed(self.hasher)
    }
}

impl<R: Read> Read for Verifier<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
