//! The IAM session policy that narrows a role to one prefix.
//!
//! IAM has wildcards and variables, and no escape for them that AWS and MinIO both accept. A
//! prefix that would need one is refused, so no name can change what the policy covers.

use std::fmt::Write;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::Access;
use crate::error::{Error, Result};

/// STS takes no longer policy.
const MAX_LENGTH: usize = 2048;

pub(super) struct Policy<'a> {
    /// `aws`, `aws-cn` or `aws-us-gov`.
    pub partition: &'a str,
    pub bucket: &'a str,
    pub prefix: &'a str,
    pub access: Access,
    /// An end before that of the session, which lasts 15 minutes at least.
    pub until: Option<SystemTime>,
    /// Whether S3 may use KMS keys for the holder, as a bucket with SSE-KMS needs.
    pub kms: bool,
}

impl Policy<'_> {
    pub fn render(&self) -> Result<String> {
        let Self {
            partition,
            bucket,
            prefix,
            ..
        } = self;
        let is_special =
            |text: &str| text.contains(['*', '?', '"', '\'', '\\']) || text.contains("${");
        if is_special(bucket) || is_special(prefix) {
            return Err(refusal("holds `*`, `?`, `${`, a quote or a backslash"));
        }
        let keys = if prefix.is_empty() {
            "*".into()
        } else {
            format!("{prefix}/*")
        };
        let (on_objects, on_keys): (&[&str], &[&str]) = match self.access {
            Access::Read => (&["s3:GetObject"], &["kms:Decrypt"]),
            Access::Write => (
                &[
                    "s3:GetObject",
                    "s3:PutObject",
                    "s3:DeleteObject",
                    "s3:AbortMultipartUpload",
                ],
                &["kms:Decrypt", "kms:GenerateDataKey"],
            ),
        };
        let bucket = format!("arn:{partition}:s3:::{bucket}");
        let mut statements = vec![
            self.allow(on_objects, &format!("{bucket}/{keys}"), None),
            self.allow(&["s3:ListBucket"], &bucket, Some(("s3:prefix", &keys))),
        ];
        if self.kms {
            statements.push(self.allow(on_keys, "*", Some(("kms:ViaService", "s3.*"))));
        }
        let policy = json!({"Version": "2012-10-17", "Statement": statements});
        let text = to_ascii(&policy.to_string());
        if text.len() > MAX_LENGTH {
            return Err(refusal("is too long"));
        }
        Ok(text)
    }

    fn allow(&self, actions: &[&str], resource: &str, like: Option<(&str, &str)>) -> Value {
        let mut statement = json!({"Effect": "Allow", "Action": actions, "Resource": resource});
        if let Some((key, pattern)) = like {
            statement["Condition"]["StringLike"] = json!({key: pattern});
        }
        if let Some(until) = self.until {
            let until = humantime::format_rfc3339_seconds(until).to_string();
            statement["Condition"]["DateLessThan"] = json!({"aws:CurrentTime": until});
        }
        statement
    }
}

fn refusal(reason: &str) -> Error {
    Error::InvalidState(format!(
        "the table's location {reason}, so no IAM policy can name it alone; move the table, set \
         vend_credentials to false, or run the server with --vending gateway"
    ))
}

/// STS takes only Latin-1 text, so other characters go as JSON escapes.
fn to_ascii(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => text.push(byte.into()),
            _ => _ = write!(text, "\\u{unit:04x}"),
        }
    }
    text
}
