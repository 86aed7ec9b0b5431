//! Canaries for the error text that `errors.rs` matches.
//!
//! Each error comes from a real call, so a test fails when an upgrade rewords it.

use arrow::array::{Int64Array, StringArray};
use arrow::compute::kernels::cast_utils::string_to_timestamp_nanos;
use arrow::compute::kernels::regexp::regexp_is_match_scalar;
use arrow::compute::kernels::{cmp, numeric};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Schema};
use datafusion::error::DataFusionError;
use datafusion::execution::context::SessionContext;
use lance_index::scalar::InvertedIndexParams;
use lance_table::feature_flags::ensure_can_write_manifest;

use super::fixtures::one_row_dataset;
use super::without_source_locations;
use crate::error::{Conflict, Error};
use crate::format::{PREPARED_FLAG, SEALED_FLAG};

/// Asserts that Lance does not call `error` invalid input, and that its text makes Pennon do so.
fn assert_classified_by_text(error: lance::Error, text: &str) {
    assert!(error.to_string().contains(text), "{error}");
    assert!(!matches!(error, lance::Error::InvalidInput { .. }), "{error}");
    let converted = Error::from(error);
    assert!(matches!(converted, Error::InvalidInput(_)), "{converted:?}");
}

async fn error_of(sql: &str) -> DataFusionError {
    let run = async { SessionContext::new().sql(sql).await?.collect().await };
    Box::pin(run).await.unwrap_err()
}

#[test]
fn only_text_tells_that_values_caused_an_arrow_error() {
    let largest = Int64Array::from(vec![i64::MAX]);
    let zero = Int64Array::from(vec![0]);
    let word = StringArray::from(vec!["word"]);
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    for (text, error) in [
        ("Arithmetic overflow", numeric::add(&largest, &largest).unwrap_err()),
        ("Cast error", cast_with_options(&word, &DataType::Int64, &strict).unwrap_err()),
        ("Compute error", regexp_is_match_scalar(&word, "(", None).unwrap_err()),
        ("Divide by zero", numeric::div(&largest, &zero).unwrap_err()),
        ("Invalid argument error", cmp::eq(&zero, &word).unwrap_err()),
        ("Parser error", string_to_timestamp_nanos("word").unwrap_err()),
        ("Schema error", Schema::empty().field_with_name("missing").unwrap_err()),
    ] {
        assert_classified_by_text(error.into(), text);
    }
}

#[tokio::test]
async fn only_text_tells_that_a_query_caused_a_shared_datafusion_error() {
    for (text, sql) in [
        ("Error during planning", "SELECT no_such_function(1)"),
        ("Execution error", "SELECT date_trunc('fortnight', now())"),
        ("Optimizer rule", "SELECT CAST('word' AS INT)"),
    ] {
        // Lance cannot unwrap an error that several operators hold, as the sides of a join do.
        let shared = std::sync::Arc::new(error_of(sql).await);
        assert_classified_by_text(DataFusionError::Shared(shared.clone()).into(), text);
    }
}

#[tokio::test]
async fn lance_ends_its_refusal_with_the_unknown_writer_flags() {
    let dataset = one_row_dataset().await;
    for (flag, conflict) in
        [(PREPARED_FLAG, Conflict::BatchInProgress), (SEALED_FLAG, Conflict::Sealed)]
    {
        let mut manifest = dataset.manifest().clone();
        manifest.writer_feature_flags |= flag;
        let refusal = ensure_can_write_manifest(&manifest).unwrap_err();
        assert_eq!(Error::from(refusal), Error::Conflict(conflict));
    }
}

#[tokio::test]
async fn lance_appends_source_locations_to_its_messages() {
    let dataset = one_row_dataset().await;
    let of_scanner = dataset.scan().limit(Some(-1), None).map(drop).unwrap_err().to_string();
    let settings = serde_json::json!({"block_size": 3});
    let of_serde = serde_json::from_value::<InvertedIndexParams>(settings).unwrap_err().to_string();
    for (message, ending) in [(of_scanner, "must be non-negative"), (of_serde, "got 3")] {
        assert!(message.contains(".rs:"), "{message}");
        assert!(without_source_locations(&message).ends_with(ending), "{message}");
    }
}
