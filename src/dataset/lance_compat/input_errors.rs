//! Lance does not always return the error of the stream that it writes.
//!
//! Where it buffers its input, only the first reader gets the original error. Later ones get its
//! text, which has lost the error's code.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// Passes `batches` to `write`. If the stream fails, returns its error in place of Lance's.
pub async fn write_keeping_input_error<T, F>(
    schema: SchemaRef,
    batches: BoxStream<'static, Result<RecordBatch>>,
    write: impl FnOnce(SendableRecordBatchStream) -> F,
) -> Result<T>
where
    F: Future<Output = lance::Result<T>>,
{
    let input_error = Arc::new(Mutex::new(None));
    let batches = batches.map_err({
        let input_error = input_error.clone();
        move |error| DataFusionError::External(Box::new(input_error.lock().insert(error).clone()))
    });
    let outcome = write(Box::pin(RecordBatchStreamAdapter::new(schema, batches))).await;
    let input_error = input_error.lock().take();
    input_error.map_or(outcome.map_err(Error::from), Err)
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::Schema;
    use lance_datafusion::spill::create_replay_spill;

    use super::*;

    #[tokio::test]
    async fn lance_replays_an_input_error_as_text() {
        let folder = tempfile::tempdir().unwrap();
        let schema = Arc::new(Schema::empty());
        let (mut sender, receiver) = create_replay_spill(folder.path().join("spill"), schema, 1024);
        let original = Error::Denied("not this tenant's row".into());
        sender.send_error(DataFusionError::External(Box::new(original.clone())));

        let first = receiver.read().try_next().await.unwrap_err();
        let replayed = receiver.read().try_next().await.unwrap_err();
        assert_eq!(Error::from_cause(&first), Some(original));
        assert_eq!(Error::from_cause(&replayed), None);
    }
}
