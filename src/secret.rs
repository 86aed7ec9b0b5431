//! A wrapper for keys and passwords that keeps them out of logs and errors.

use std::fmt;

/// A key or password. Its `Debug` form hides it, and it has no `Display` or `Serialize`.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The fewest characters of a key that an operator chooses.
    pub const MIN_LENGTH: usize = 16;

    /// 256 bits from a cryptographic generator, as hex.
    pub fn random() -> Self {
        Self(hex::encode(rand::random::<[u8; 32]>()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
