//! Lance writes a file that nobody can read if a dictionary column outgrows its key type.
//!
//! Its writer merges the dictionaries of a file's batches. If they overflow the key type it stores
//! wider keys, which its reader rejects. Arrow's merge can keep duplicates, so this also happens to
//! columns with few distinct values. A file is safe if all its batches share one dictionary.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, AsArray, RecordBatch, UInt64Array, make_array};
use arrow::compute::{CastOptions, cast_with_options, concat, concat_batches, take};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;

use crate::error::Result;

/// The number of values that a dictionary's keys can tell apart, if a file could hold more.
fn capacity(data_type: &DataType) -> Option<usize> {
    let DataType::Dictionary(key, _) = data_type else {
        return None;
    };
    match **key {
        DataType::Int8 => Some(1 << 7),
        DataType::UInt8 => Some(1 << 8),
        DataType::Int16 => Some(1 << 15),
        DataType::UInt16 => Some(1 << 16),
        _ => None,
    }
}

/// Arrow panics when it concatenates slices of a dictionary that uses every key, so one stays free.
fn has_spare_key(dictionary: &ArrayRef) -> bool {
    Some(dictionary.as_any_dictionary().values().len()) < capacity(dictionary.data_type())
}

/// Whether a type is or contains a dictionary with keys of 8 or 16 bits.
pub fn can_overflow(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => can_overflow(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| can_overflow(field.data_type())),
        other => capacity(other).is_some(),
    }
}

/// A field with each dictionary in it replaced by the type of its values.
pub fn without_dictionaries(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Dictionary(_, values) => values.as_ref().clone(),
        DataType::List(item) => DataType::List(without_dictionaries(item)),
        DataType::LargeList(item) => DataType::LargeList(without_dictionaries(item)),
        DataType::FixedSizeList(item, size) => {
            DataType::FixedSizeList(without_dictionaries(item), *size)
        }
        DataType::Map(entry, sorted) => DataType::Map(without_dictionaries(entry), *sorted),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(without_dictionaries).collect())
        }
        _ => return field.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// `schema` with each dictionary in it replaced by the type of its values.
pub fn decoded_schema(schema: &Schema) -> SchemaRef {
    let fields: Vec<_> = schema.fields().iter().map(without_dictionaries).collect();
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

/// The dictionary arrays of a batch that can overflow, at any depth, in the order of its schema.
pub fn narrow_dictionaries(batch: &RecordBatch) -> Vec<ArrayRef> {
    fn collect(data: &ArrayData, found: &mut Vec<ArrayRef>) {
        if capacity(data.data_type()).is_some() {
            found.push(make_array(data.clone()));
        } else {
            for child in data.child_data() {
                collect(child, found);
            }
        }
    }
    let mut found = Vec::new();
    for column in batch.columns() {
        collect(&column.to_data(), &mut found);
    }
    found
}

/// Whether Lance can write batches with these [`narrow_dictionaries`] to one file.
pub fn fit_one_file(batches: &[&Vec<ArrayRef>]) -> bool {
    let Some(first) = batches.first() else {
        return true;
    };
    first.iter().enumerate().all(|(position, dictionary)| {
        let arrays: Vec<_> =
            batches.iter().filter_map(|it| it.get(position)).map(AsRef::as_ref).collect();
        let values = dictionary.as_any_dictionary().values().data_type();
        let is_bytes = matches!(
            values,
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Binary | DataType::LargeBinary
        );
        if is_bytes || values.is_primitive() {
            return concat(&arrays).is_ok_and(|merged| has_spare_key(&merged));
        }
        // Arrow does not merge other values, and panics if there are too many of them.
        let total = arrays.iter().map(|it| it.as_any_dictionary().values().len()).sum();
        Some(total) < capacity(dictionary.data_type())
    })
}

/// Regroups batches, in order, so that those of each group share their dictionaries. There is
/// always at least one group.
pub fn group_into_files(
    schema: &SchemaRef,
    batches: Vec<RecordBatch>,
) -> Result<Vec<Vec<RecordBatch>>> {
    let dictionaries: Vec<_> = batches.iter().map(narrow_dictionaries).collect();
    let is_shared = |(a, b): (&ArrayRef, &ArrayRef)| {
        a.as_any_dictionary().values().to_data().ptr_eq(&b.as_any_dictionary().values().to_data())
    };
    let mut neighbours = dictionaries.iter().zip(dictionaries.iter().skip(1));
    if neighbours.all(|(a, b)| a.iter().zip(b).all(is_shared))
        && dictionaries.iter().flatten().all(has_spare_key)
    {
        return Ok(vec![batches]);
    }
    let plain = decoded_schema(schema);
    let decoded = batches.into_iter().map(|batch| cast_batch(&batch, &plain));
    let whole = concat_batches(&plain, &decoded.collect::<Result<Vec<_>, _>>()?)?;
    Ok(encode_dictionaries(&whole, schema)?.into_iter().map(|batch| vec![batch]).collect())
}

/// Gives decoded rows the types of `schema`, in as many batches as its key types make necessary.
pub fn encode_dictionaries(rows: &RecordBatch, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
    match cast_batch(rows, schema) {
        Ok(encoded) if narrow_dictionaries(&encoded).iter().all(has_spare_key) => {
            return Ok(vec![encoded]);
        }
        Ok(_) | Err(ArrowError::DictionaryKeyOverflowError) if rows.num_rows() > 1 => {}
        encoded => return Ok(vec![encoded?]),
    }
    let middle = rows.num_rows() / 2;
    let mut batches = encode_dictionaries(&rows.slice(0, middle), schema)?;
    batches.extend(encode_dictionaries(&rows.slice(middle, rows.num_rows() - middle), schema)?);
    Ok(batches)
}

fn cast_batch(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    if rows.schema_ref() == schema {
        return Ok(rows.clone());
    }
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let cast = |(values, field): (&ArrayRef, &FieldRef)| {
        let wanted = field.data_type();
        if values.data_type() == wanted || !values.data_type().is_nested() {
            return cast_with_options(values, wanted, &strict);
        }
        // A slice of a list keeps the items of the other rows, and a cast would encode them too.
        let own = take(values, &UInt64Array::from_iter_values(0..values.len() as u64), None)?;
        cast_with_options(&own, wanted, &strict)
    };
    let columns = rows.columns().iter().zip(schema.fields()).map(cast);
    RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use arrow::array::RecordBatchIterator;
    use lance::Dataset;

    use super::super::fixtures::hundred_words;
    use super::*;

    async fn is_readable_in_one_file(batches: Vec<RecordBatch>) -> bool {
        let schema = batches[0].schema();
        let rows = RecordBatchIterator::new(batches.into_iter().map(Ok), schema);
        let dataset = Box::pin(Dataset::write(rows, "memory://", None)).await.unwrap();
        dataset.scan().try_into_batch().await.is_ok()
    }

    #[tokio::test]
    async fn lance_writes_dictionary_keys_that_it_cannot_read() {
        let batches = vec![hundred_words("a"), hundred_words("b")];
        assert!(!is_readable_in_one_file(batches.clone()).await);

        let files = group_into_files(&batches[0].schema(), batches).unwrap();
        assert_eq!(files.len(), 2);
        for file in files {
            assert!(is_readable_in_one_file(file).await);
        }
    }

    #[test]
    fn batches_with_the_same_values_share_a_file() {
        let batches: Vec<_> = (0..20).map(|_| hundred_words("a")).collect();
        let files = group_into_files(&batches[0].schema(), batches).unwrap();
        let rows: Vec<_> = files.iter().flatten().map(RecordBatch::num_rows).collect();
        assert_eq!(rows, [2000]);
    }
}
