//! Lance fails a read that gathers more values of a dictionary column than its key type holds.
//!
//! Each fragment has its own dictionary, and a take or a sort merges those of many. The files can
//! also be decoded to plain values, so a read that overflows is repeated in a way that cannot.
//!
//! The same goes for an expression that fails. It runs on every value of a dictionary, so its error
//! may be about a row that is deleted or that belongs to another tenant.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::session::Session;
use lance_core::datatypes::{Field, LogicalType, Schema};
use lance_table::format::Manifest;

use super::dictionaries::can_overflow;
use super::handler::pinned_handler;
use crate::error::{Error, Result};

type Batches = BoxStream<'static, Result<RecordBatch>>;

pub fn has_narrow_dictionary(schema: &Schema) -> bool {
    schema.fields.iter().any(|field| can_overflow(&field.data_type()))
}

pub fn has_dictionary(schema: &Schema) -> bool {
    schema.fields_pre_order().any(|field| field.logical_type.to_string().starts_with("dict:"))
}

/// Whether a read that failed in this way may succeed on decoded dictionaries.
pub fn may_pass_decoded(error: &Error) -> bool {
    matches!(error, Error::InvalidInput(_)) || may_be_overflow(error)
}

/// Whether an overflow can be the cause. Lance calls a file damaged if it overflowed when written.
pub fn may_be_overflow(error: &Error) -> bool {
    match error {
        Error::Internal(message) | Error::InvalidInput(message) => {
            message.contains("Dictionary key bigger than the key type")
        }
        other => matches!(other, Error::InvalidState(_)),
    }
}

/// Opens the files of `dataset` under an edited copy of its manifest. It has no caches, since Lance
/// keys them by version and fragment id, and the real version must not find the copy's entries.
pub async fn open_with_manifest(dataset: &Dataset, manifest: &Manifest) -> Result<Dataset> {
    let session = Session::new(0, 0, dataset.session().store_registry());
    let builder = DatasetBuilder::from_uri(dataset.uri())
        .with_session(Arc::new(session))
        .with_commit_handler(pinned_handler(Some(dataset.manifest_location().clone()), None))
        .with_serialized_manifest(&manifest.serialized())?;
    Ok(Box::pin(builder.load()).await?)
}

/// The same version, with its dictionary columns read as plain values.
pub async fn open_decoded(dataset: &Dataset) -> Result<Dataset> {
    fn decode(field: &mut Field) -> Result<()> {
        if let DataType::Dictionary(_, values) = field.data_type() {
            field.logical_type = LogicalType::try_from(values.as_ref())?;
            field.dictionary = None;
        }
        field.children.iter_mut().try_for_each(decode)
    }
    let mut manifest = dataset.manifest().clone();
    manifest.schema.fields.iter_mut().try_for_each(decode)?;
    open_with_manifest(dataset, &manifest).await
}

/// Yields `batches`. If a dictionary may have failed them, it goes on with `again`, which must give the same rows in
/// the same order.
pub fn retry_on_dictionary_error(
    batches: Batches,
    again: BoxFuture<'static, Result<Batches>>,
) -> Batches {
    let read = Read { batches, again: Some(again), yielded: 0, position: 0 };
    stream::try_unfold(read, |mut read| async move {
        Ok(read.next_batch().await?.map(|batch| (batch, read)))
    })
    .boxed()
}

struct Read {
    batches: Batches,
    again: Option<BoxFuture<'static, Result<Batches>>>,
    /// The rows that the caller has, and those that have been taken from `batches`.
    yielded: usize,
    position: usize,
}

impl Read {
    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            match self.batches.try_next().await {
                Ok(Some(batch)) => {
                    self.position += batch.num_rows();
                    let new = self.position.saturating_sub(self.yielded);
                    if new > 0 {
                        self.yielded = self.position;
                        return Ok(Some(batch.slice(batch.num_rows() - new, new)));
                    }
                }
                Ok(None) => return Ok(None),
                Err(error) => {
                    let again = self.again.take().filter(|_| may_pass_decoded(&error));
                    self.batches = again.ok_or(error)?.await?;
                    self.position = 0;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::RecordBatchIterator;
    use lance::dataset::WriteParams;

    use super::super::fixtures::hundred_words;
    use super::*;

    #[tokio::test]
    async fn lance_cannot_take_rows_whose_dictionaries_overflow_together() {
        let folder = tempfile::tempdir().unwrap();
        let batches = [hundred_words("a"), hundred_words("b")];
        let schema = batches[0].schema();
        let rows = RecordBatchIterator::new(batches.map(Ok), schema);
        let params = WriteParams { max_rows_per_file: 100, ..WriteParams::default() };
        let written = Dataset::write(rows, folder.path().to_str().unwrap(), Some(params));
        let dataset = Box::pin(written).await.unwrap();

        let all: Vec<u64> = (0..200).collect();
        let error = dataset.take(&all, dataset.schema().clone()).await.unwrap_err();
        assert!(may_be_overflow(&error.into()));
        let decoded = open_decoded(&dataset).await.unwrap();
        assert_eq!(decoded.take(&all, decoded.schema().clone()).await.unwrap().num_rows(), 200);
    }

    #[tokio::test]
    async fn a_file_that_overflowed_is_read_as_plain_values() {
        let folder = tempfile::tempdir().unwrap();
        let batches = [hundred_words("a"), hundred_words("b")];
        let schema = batches[0].schema();
        let rows = RecordBatchIterator::new(batches.map(Ok), schema);
        let written = Dataset::write(rows, folder.path().to_str().unwrap(), None);
        let dataset = Box::pin(written).await.unwrap();

        assert!(may_be_overflow(&dataset.scan().try_into_batch().await.unwrap_err().into()));
        let decoded = open_decoded(&dataset).await.unwrap();
        assert_eq!(decoded.scan().try_into_batch().await.unwrap().num_rows(), 200);
    }

    #[tokio::test]
    async fn a_repeated_read_skips_the_rows_that_were_yielded() {
        let words = hundred_words("a");
        let damaged = Error::InvalidState("damaged".into());
        let first = stream::iter([Ok(words.slice(0, 30)), Err(damaged)]).boxed();
        let second = stream::iter([Ok(words.slice(0, 20)), Ok(words.slice(20, 80))]).boxed();
        let read = retry_on_dictionary_error(first, Box::pin(async move { Ok(second) }));
        let read: Vec<_> = read.try_collect().await.unwrap();
        assert_eq!(read, [words.slice(0, 30), words.slice(30, 70)]);
    }
}
