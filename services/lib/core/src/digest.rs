//! Short digests, to tell whether content has changed.

use sha2::{Digest, Sha256};

/// The first 128 bits of the bytes' SHA-256, in hexadecimal. Providers store these across upgrades,
/// so the function can never change.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..16])
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_the_first_half_of_the_sha_256() {
        assert_eq!(super::digest("abc"), "ba7816bf8f01cfea414140de5dae2223");
    }
}
