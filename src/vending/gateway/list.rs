//! ListObjectsV2 within one table. A continuation token is the last key of its page.

use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use s3s::dto::{CommonPrefix, ListObjectsV2Input, ListObjectsV2Output, Object};
use s3s::{S3Result, s3_error};

use super::auth::TableAccess;
use super::read::etag;
use crate::storage::{Page, PageRequest};
use crate::vending::mapping::strip_folder;

const MAX_KEYS: i32 = 1000;

pub(super) async fn list(
    access: &TableAccess,
    input: ListObjectsV2Input,
) -> S3Result<ListObjectsV2Output> {
    let prefix = input.prefix.as_deref().unwrap_or_default();
    let relative = access.listing(&input.bucket, prefix)?;
    let use_delimiter = match input.delimiter.as_deref() {
        None | Some("") => false,
        Some("/") => true,
        Some(_) => return Err(s3_error!(NotImplemented, "the only delimiter is `/`")),
    };
    let max_keys = input.max_keys.unwrap_or(MAX_KEYS).min(MAX_KEYS);
    let limit = usize::try_from(max_keys)
        .map_err(|_| s3_error!(InvalidArgument, "max-keys is negative"))?;
    let after = match &input.continuation_token {
        Some(token) => URL_SAFE_NO_PAD
            .decode(token)
            .ok()
            .and_then(|key| String::from_utf8(key).ok())
            .ok_or_else(|| {
                s3_error!(InvalidArgument, "the continuation token is not from this gateway")
            })?,
        None => input.start_after.clone().unwrap_or_default(),
    };

    // A starting point outside the prefix comes either before all of its keys or after them.
    let within = strip_folder(&access.prefix, &after).filter(|_| after.starts_with(prefix));
    let page = if limit == 0 || (within.is_none() && *after > *prefix) {
        Page::default()
    } else {
        let request = PageRequest {
            prefix: relative.into(),
            after: within.unwrap_or_default().into(),
            use_delimiter,
            limit,
        };
        access.table.list_page(request).await?
    };

    let last = page.entries.last().filter(|_| page.more);
    let next_token = last.map(|last| URL_SAFE_NO_PAD.encode(access.key(&last.name)));
    let key_count = i32::try_from(page.entries.len()).ok();
    let mut contents = Vec::new();
    let mut folders = Vec::new();
    for entry in page.entries {
        let key = Some(access.key(&entry.name));
        match entry.file {
            None => folders.push(CommonPrefix { prefix: key }),
            Some(file) => contents.push(Object {
                key,
                size: i64::try_from(file.size).ok(),
                e_tag: etag(file.e_tag.as_deref()),
                last_modified: Some(SystemTime::from(file.modified).into()),
                ..Object::default()
            }),
        }
    }
    Ok(ListObjectsV2Output {
        name: Some(input.bucket),
        prefix: input.prefix,
        delimiter: input.delimiter,
        start_after: input.start_after,
        continuation_token: input.continuation_token,
        max_keys: Some(max_keys),
        key_count,
        is_truncated: Some(next_token.is_some()),
        next_continuation_token: next_token,
        contents: Some(contents),
        common_prefixes: Some(folders),
        ..ListObjectsV2Output::default()
    })
}
