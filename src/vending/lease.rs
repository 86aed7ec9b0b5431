//! Temporary S3 credentials, spelled as the `storage_options` of a Lance client.
//!
//! Lance fills every option that is missing from the client's `AWS_*` environment, looking each up
//! under one exact name. So all that decide where a request goes and how it is signed are given.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(super) struct Lease<'a> {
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

impl Lease<'_> {
    pub fn life(&self) -> Duration {
        let life = self.expires_at.duration_since(self.issued_at);
        life.unwrap_or_default()
    }

    pub fn into_options(self) -> HashMap<String, String> {
        // Credentials are handed out with half their life left or more. An offset near that half
        // would make the client ask again for every storage request.
        let refresh_offset = (self.life() / 5).min(Duration::from_mins(5));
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
            ("expires_at_millis", epoch_millis(self.expires_at).to_string()),
            ("refresh_offset_millis", refresh_offset.as_millis().to_string()),
        ];
        options.map(|(name, value)| (name.to_owned(), value)).into()
    }
}

pub(super) fn epoch_millis(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(since.as_millis()).unwrap_or(u64::MAX)
}
