//! Converts storage errors to S3 errors.
//!
//! A cause can name the server's paths and hosts, so it goes to the log and the reply has fixed
//! text.

use std::io::ErrorKind;

use s3s::{S3Error, S3ErrorCode, s3_error};

use crate::error::Error;

impl From<Error> for S3Error {
    fn from(error: Error) -> Self {
        tracing::warn!(cause = %error, "a gateway request failed");
        match error {
            Error::Throttled(_) => s3_error!(SlowDown, "the server is busy; try again shortly"),
            Error::Unavailable(_) => {
                s3_error!(ServiceUnavailable, "storage is unavailable; try again shortly")
            }
            _ => s3_error!(InternalError, "internal error; the server's log has the cause"),
        }
    }
}

/// Whether a directory could not even hold a file of that name.
fn is_impossible_name(error: &object_store::Error) -> bool {
    let first: &dyn std::error::Error = error;
    std::iter::successors(Some(first), |cause| cause.source())
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|cause| {
            matches!(
                cause.kind(),
                ErrorKind::NotADirectory | ErrorKind::IsADirectory | ErrorKind::InvalidFilename
            )
        })
}

pub(super) fn is_missing(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. }) || is_impossible_name(error)
}

pub(super) fn read_error(error: object_store::Error) -> S3Error {
    match error {
        _ if is_missing(&error) => s3_error!(NoSuchKey, "the key does not exist"),
        object_store::Error::NotModified { .. } => s3_error!(NotModified),
        other => write_error(other),
    }
}

/// For a copy, an unchanged source is a failed condition like any other.
pub(super) fn copy_error(error: S3Error) -> S3Error {
    match error.code() {
        S3ErrorCode::NotModified => s3_error!(PreconditionFailed),
        _ => error,
    }
}

pub(super) fn write_error(error: object_store::Error) -> S3Error {
    use object_store::Error as Store;

    match error {
        Store::AlreadyExists { .. } | Store::Precondition { .. } => {
            s3_error!(PreconditionFailed, "the request's condition does not hold")
        }
        Store::NotImplemented { .. } | Store::NotSupported { .. } => {
            s3_error!(NotImplemented, "the storage behind the gateway cannot do this")
        }
        _ if is_impossible_name(&error) => s3_error!(
            InvalidArgument,
            "in a directory, no key can be both a file and a folder, or have a segment over 250 bytes"
        ),
        other => Error::from(other).into(),
    }
}

/// The S3 error code in a bucket's XML reply. `object_store` keeps the type that holds the reply
/// private, so the reply can be reached only through the error's `Display` form.
fn bucket_error_code(error: &object_store::Error) -> Option<S3ErrorCode> {
    let reply = error.to_string();
    let (code, _) = reply.split_once("<Code>")?.1.split_once("</Code>")?;
    S3ErrorCode::from_bytes(code.as_bytes())
}

/// Passes on the bucket's errors about a multipart upload that only the client can fix.
pub(super) fn upload_error(error: object_store::Error) -> S3Error {
    match bucket_error_code(&error) {
        Some(S3ErrorCode::NoSuchUpload) => no_such_upload(),
        Some(S3ErrorCode::InvalidPart) => invalid_part(),
        Some(S3ErrorCode::EntityTooSmall) => {
            s3_error!(EntityTooSmall, "every part but the last must have 5 MiB or more")
        }
        _ => write_error(error),
    }
}

pub(super) fn no_such_upload() -> S3Error {
    s3_error!(NoSuchUpload, "no such upload is open for this key; start it again")
}

pub(super) fn invalid_part() -> S3Error {
    s3_error!(InvalidPart, "a listed part was not uploaded, or has another ETag")
}
