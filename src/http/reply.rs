//! Helpers for handlers' replies: the spec's JSON form of an error, integer conversion, and
//! protection against cancellation.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use lance_namespace::models::ErrorResponse;

use crate::error::{Error, Result};
use crate::runtime::in_current_request;

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (code, status) = self.code_and_status();
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let body = ErrorResponse { error: Some(self.public_message()), ..ErrorResponse::new(code) };
        let mut response = (status, Json(body)).into_response();
        let advice = match self {
            Self::Throttled(_) | Self::Unavailable(_) | Self::Upstream(_) => {
                Some((RETRY_AFTER, "1"))
            }
            Self::Unauthenticated(_) => Some((WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        if let Some((name, value)) = advice {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        // The dispatcher logs the full error with the request id.
        response.extensions_mut().insert(self);
        response
    }
}

/// Runs `work` in its own task, so that it is not cancelled if the client disconnects. Use it for a
/// change of several steps, which must either finish or clean up.
pub async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(in_current_request(work)).await?
}

/// Converts a count or version to the spec's integer type, saturating.
pub fn to_i64(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
