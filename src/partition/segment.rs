//! Parses and formats one selector segment of an id, such as `tenant=acme`.

use crate::error::{Error, Result};
use crate::spelling::spell_text;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Segment<'a> {
    /// `tenant=acme`, `tenant.acme` or, in hex, `tenant..61636d65`. `tenant..null` has no text.
    Value { key: &'a str, text: Option<String> },
    /// A spec version, such as `v2`.
    Spec(u32),
    /// Anything else. It can only be part of a stored id; see `tree::is_stored_id`.
    Stored(&'a str),
}

impl<'a> Segment<'a> {
    pub(super) fn parse(segment: &'a str) -> Result<Self> {
        let Some(at) = segment.find(['=', '.']) else {
            let spec = segment.strip_prefix('v').and_then(|number| number.parse().ok());
            return Ok(spec.map_or(Self::Stored(segment), Self::Spec));
        };
        let (key, rest) = segment.split_at(at);
        let text = match rest.strip_prefix("..") {
            Some("null") => None,
            Some(digits) => {
                let text = hex::decode(digits).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                Some(text.ok_or_else(|| {
                    Error::invalid(format!(
                        "after `..` in {segment:?} must come `null` or the hex of UTF-8 text; \
                         write `{key}=value` to give a value literally"
                    ))
                })?)
            }
            None => rest.get(1..).map(str::to_owned),
        };
        Ok(Self::Value { key, text })
    }
}

/// Formats a key and value using only characters that every client allows in a table name.
pub fn format_segment(key: &str, text: Option<&str>) -> String {
    [key, &spell_text(text)].concat()
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_value_is_read_back_from_its_spelling() {
        let pieces = [".", "..", "=", "null", "61", "a", "$", "/", " ", "*", "'", "é", "租"];
        let mut rng = SmallRng::seed_from_u64(7);
        for _ in 0..5_000 {
            let length = rng.random_range(0..5);
            let text: String = (0..length).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
            let text = rng.random_bool(0.99).then_some(text);
            let segment = format_segment("k", text.as_deref());
            assert!(segment.chars().all(|ch| ch.is_ascii_alphanumeric() || "_.-".contains(ch)));
            assert_eq!(Segment::parse(&segment), Ok(Segment::Value { key: "k", text }));
        }
    }

    #[test]
    fn a_literal_value_is_never_decoded() {
        let text = Some("..null".into());
        assert_eq!(Segment::parse("k=..null"), Ok(Segment::Value { key: "k", text }));
    }
}
