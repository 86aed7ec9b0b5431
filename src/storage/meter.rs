//! Counts the calls to storage, and gives each a span in the trace of the request that made it.

use futures::StreamExt;
use futures::stream::BoxStream;
use tracing::{Instrument, Span};

use crate::metrics::METRICS;
use crate::tally::StorageTally;

pub async fn metered<T>(method: &'static str, call: impl Future<Output = T>) -> T {
    call.instrument(begin(method)).await
}

/// The span lasts as long as the stream.
pub fn metered_stream<T: 'static>(
    method: &'static str,
    items: BoxStream<'static, T>,
) -> BoxStream<'static, T> {
    let span = begin(method);
    items.inspect(move |_| drop(span.enter())).boxed()
}

fn begin(method: &'static str) -> Span {
    METRICS.storage_requests.get_or_create(&[("method", method)]).inc();
    begin_wait(method)
}

/// Counts a wait for storage and gives its span. It may be for a call that another request shares.
pub fn begin_wait(method: &'static str) -> Span {
    StorageTally::count(method);
    // Outside a request, each call would be a trace of its own.
    if Span::current().is_none() { Span::none() } else { tracing::debug_span!("storage", method) }
}
