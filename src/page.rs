//! Keyset pagination for list routes.
//!
//! A page token holds the last key returned, so changes between pages neither skip nor repeat the
//! items that stay.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::error::{Error, Result};

/// The size of a page when the caller asks for more, or sets no limit.
const MAX_PAGE_SIZE: usize = 10_000;

#[derive(Debug, Clone)]
pub struct Paging {
    after: Option<String>,
    limit: usize,
}

#[derive(Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub token: Option<String>,
}

impl Paging {
    pub fn new(token: Option<&str>, limit: Option<i32>) -> Result<Self> {
        let token = token.filter(|token| !token.is_empty());
        let after = token.map(|token| decode_token(token).ok_or_else(bad_token)).transpose()?;
        let limit = limit
            .map_or(Ok(MAX_PAGE_SIZE), usize::try_from)
            .map_err(|_| Error::invalid("limit must not be negative"))?
            .min(MAX_PAGE_SIZE);
        Ok(Self { after, limit })
    }

    /// The key of the last item of the page before.
    pub fn after(&self) -> Option<&str> {
        self.after.as_deref()
    }

    /// How many items [`Paging::cut`] needs in order to tell whether another page follows.
    pub fn wanted(&self) -> usize {
        self.limit + 1
    }

    /// Takes one page from items that already start after [`Paging::after`].
    pub fn cut<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        key: impl Fn(&T) -> String,
    ) -> Page<T> {
        let mut items: Vec<T> = items.into_iter().take(self.wanted()).collect();
        let more = items.len() > self.limit;
        items.truncate(self.limit);
        let last = items.last().filter(|_| more);
        let token = last.map(|item| encode_token(&key(item)));
        Page { items, token }
    }

    /// Takes one page from a whole list of named items, in the order of their names.
    pub fn sorted_page<T>(&self, mut items: Vec<(String, T)>) -> Page<(String, T)> {
        items.retain(|(name, _)| Some(name.as_str()) > self.after());
        items.sort_by(|a, b| a.0.cmp(&b.0));
        items.dedup_by(|a, b| a.0 == b.0);
        self.cut(items, |(name, _)| name.clone())
    }
}

impl<T> Page<T> {
    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), token: self.token }
    }
}

pub fn bad_token() -> Error {
    Error::invalid("page_token is not one that this list gave; start again without it")
}

/// The token of the page that follows the item with this key.
pub fn encode_token(key: &str) -> String {
    URL_SAFE_NO_PAD.encode(key)
}

pub fn decode_token(token: &str) -> Option<String> {
    String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()
}
