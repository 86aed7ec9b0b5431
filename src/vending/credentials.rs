//! Formats temporary credentials as the `storage_options` of a Lance client.
//!
//! Lance fills each missing option from the client's `AWS_*` environment, and recognizes an option
//! as present only under one exact name. So every option that decides where a request goes and how
//! it is signed is set here, under that name.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(super) struct S3Credentials<'a> {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: String,
    pub endpoint: &'a str,
    pub region: &'a str,
    /// Whether `endpoint` already names the bucket.
    pub virtual_hosted: bool,
    pub issued_at: SystemTime,
    pub expires_at: SystemTime,
}

impl S3Credentials<'_> {
    pub fn into_options(self) -> HashMap<String, String> {
        let plain_http = self.endpoint.starts_with("http://");
        let options = [
            ("aws_access_key_id", self.access_key_id),
            ("aws_secret_access_key", self.secret_access_key),
            ("aws_session_token", self.session_token),
            ("aws_endpoint", self.endpoint.into()),
            ("aws_endpoint_url_s3", self.endpoint.into()),
            ("aws_region", self.region.into()),
            ("aws_virtual_hosted_style_request", self.virtual_hosted.to_string()),
            ("aws_skip_signature", "false".into()),
            ("allow_http", plain_http.to_string()),
        ];
        with_expiry(options, self.issued_at, self.expires_at)
    }
}

/// Adds the options that tell a client when its credentials expire and when to refresh them.
pub(super) fn with_expiry<const N: usize>(
    options: [(&str, String); N],
    issued_at: SystemTime,
    end: SystemTime,
) -> HashMap<String, String> {
    // Credentials are handed out with half their life left or more. An offset near that half
    // would make the client ask again for every storage request.
    let offset =
        (end.duration_since(issued_at).unwrap_or_default() / 5).min(Duration::from_mins(5));
    let expiry = [
        ("expires_at_millis", epoch_millis(end).to_string()),
        ("refresh_offset_millis", offset.as_millis().to_string()),
    ];
    options.into_iter().chain(expiry).map(|(name, value)| (name.to_owned(), value)).collect()
}

pub(super) fn epoch_millis(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(since.as_millis()).unwrap_or(u64::MAX)
}
