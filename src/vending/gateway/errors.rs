//! Failures as S3 errors. A cause can name the server's paths and hosts, so it goes to the log
//! and the reply has fixed text.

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

pub(super) fn on_read(error: object_store::Error) -> S3Error {
    match error {
        _ if is_missing(&error) => s3_error!(NoSuchKey, "the key does not exist"),
        object_store::Error::NotModified { .. } => s3_error!(NotModified),
        other => on_write(other),
    }
}

/// For a copy, an unchanged source is a failed condition like any other.
pub(super) fn on_copy(error: S3Error) -> S3Error {
    match error.code() {
        S3ErrorCode::NotModified => s3_error!(PreconditionFailed),
        _ => error,
    }
}

pub(super) fn on_write(error: object_store::Error) -> S3Error {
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

/// A bucket's complaints about an upload are the client's to fix, and `object_store` has them
/// only as text.
pub(super) fn on_upload(error: object_store::Error) -> S3Error {
    let text = error.to_string();
    let says = |code| text.contains(&format!("<Code>{code}</Code>"));
    if says("NoSuchUpload") {
        no_such_upload()
    } else if says("InvalidPart") {
        invalid_part()
    } else if says("EntityTooSmall") {
        s3_error!(EntityTooSmall, "every part but the last must have 5 MiB or more")
    } else {
        on_write(error)
    }
}

pub(super) fn no_such_upload() -> S3Error {
    s3_error!(NoSuchUpload, "no such upload is open for this key; start it again")
}

pub(super) fn invalid_part() -> S3Error {
    s3_error!(InvalidPart, "a listed part was not uploaded, or has another ETag")
}
