//! Converts between JSON values and Arrow columns.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, FixedSizeListArray, Float64Array, LargeBinaryArray,
    ListArray, RecordBatch, StringArray, StructArray, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, Float32Type, Float64Type};
use arrow::util::display::array_value_to_string;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::record::{METADATA, Record};
use crate::dataset::STRICT_CAST;
use crate::error::{Error, Result};

/// Why a value cannot be converted. The caller adds which record the value is in.
type Problem = String;

/// Converts values to a column. An error names the field but not the row; to find the row, convert
/// the values one at a time.
pub(super) fn column(field: &Field, values: &[&Value]) -> Result<ArrayRef, Problem> {
    if values.iter().all(|value| value.is_null()) {
        return Ok(new_null_array(field.data_type(), values.len()));
    }
    if field.name() == METADATA {
        let texts = values.iter().map(|value| (!value.is_null()).then(|| value.to_string()));
        return cast(&texts.collect::<StringArray>(), field.data_type())
            .map_err(|it| it.to_string());
    }
    convert(field.data_type(), values).map_err(|problem| format!("{}: {problem}", field.name()))
}

fn read_each<'a, T, C: FromIterator<Option<T>>>(
    values: &[&'a Value],
    expected: &str,
    read: impl Fn(&'a Value) -> Option<T>,
) -> Result<C, Problem> {
    let one = |value: &&'a Value| match value {
        Value::Null => Ok(None),
        value => read(value).map(Some).ok_or_else(|| format!("it must be {expected}")),
    };
    values.iter().map(one).collect()
}

fn convert(data_type: &DataType, values: &[&Value]) -> Result<ArrayRef, Problem> {
    let nulls = || Some(values.iter().map(|value| !value.is_null()).collect::<NullBuffer>());
    let problem = |cause: arrow::error::ArrowError| cause.to_string();
    let (plain, expected): (ArrayRef, _) = match data_type {
        DataType::Struct(fields) => return structs(fields, values, nulls()),
        DataType::List(item) => {
            let lists: Vec<_> = read_each(values, "a list", Value::as_array)?;
            let offsets =
                OffsetBuffer::from_lengths(lists.iter().map(|list| list.map_or(0, Vec::len)));
            let items = convert(
                item.data_type(),
                &lists.into_iter().flatten().flatten().collect::<Vec<_>>(),
            )?;
            return Ok(Arc::new(
                ListArray::try_new(item.clone(), offsets, items, nulls()).map_err(problem)?,
            ));
        }
        DataType::FixedSizeList(item, size) => {
            let length = size.unsigned_abs() as usize;
            let is_whole =
                |list: &&Vec<Value>| list.len() == length && list.iter().all(Value::is_number);
            let lists: Vec<_> = read_each(values, &format!("a list of {size} numbers"), |it| {
                it.as_array().filter(is_whole)
            })?;
            let zero = Value::from(0);
            let items = lists.iter().flat_map(|list| {
                (0..length).map(|at| list.and_then(|it| it.get(at)).unwrap_or(&zero))
            });
            let items = convert(item.data_type(), &items.collect::<Vec<_>>())?;
            return Ok(Arc::new(
                FixedSizeListArray::try_new(item.clone(), *size, items, nulls())
                    .map_err(problem)?,
            ));
        }
        DataType::Boolean => {
            return Ok(Arc::new(read_each::<_, BooleanArray>(
                values,
                "true or false",
                Value::as_bool,
            )?));
        }
        DataType::Binary | DataType::LargeBinary => {
            let bytes: LargeBinaryArray =
                read_each(values, "base64", |it| STANDARD.decode(it.as_str()?).ok())?;
            (Arc::new(bytes), "base64")
        }
        _ if data_type.is_floating() => {
            let largest = if *data_type == DataType::Float64 { f64::MAX } else { f32::MAX.into() };
            let numbers: Float64Array = read_each(values, "a number in range", |it| {
                it.as_f64().filter(|it| it.abs() <= largest)
            })?;
            (Arc::new(numbers), "a number")
        }
        _ if data_type.is_numeric() => {
            let digits: StringArray =
                read_each(values, "a number", |it| it.as_number().map(ToString::to_string))?;
            (Arc::new(digits), "a whole number in range")
        }
        _ if data_type.is_temporal() => {
            let expected = "a time such as 2026-01-31T08:00:00Z";
            (
                Arc::new(read_each::<_, StringArray>(values, expected, |it| {
                    Some(it.as_str()?.trim())
                })?),
                expected,
            )
        }
        _ => (
            Arc::new(read_each::<_, StringArray>(values, "text", Value::as_str)?),
            "one of fewer different texts",
        ),
    };
    cast_with_options(&plain, data_type, &STRICT_CAST).map_err(|_| format!("it must be {expected}"))
}

fn structs(
    fields: &Fields,
    values: &[&Value],
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, Problem> {
    let objects: Vec<_> = read_each(values, "an object", Value::as_object)?;
    let mut keys = objects.iter().flatten().flat_map(|object| object.keys());
    if let Some(key) = keys.find(|key| fields.find(key).is_none()) {
        let names: Vec<_> = fields.iter().map(|field| field.name()).collect();
        return Err(format!("it has no field {key:?}; its fields are {names:?}"));
    }
    let child = |field: &Arc<Field>| {
        column(field, &values.iter().map(|it| &it[field.name()]).collect::<Vec<_>>())
    };
    let children = fields.iter().map(child).collect::<Result<_, _>>()?;
    Ok(Arc::new(
        StructArray::try_new(fields.clone(), children, nulls).map_err(|it| it.to_string())?,
    ))
}

pub(super) fn records(batch: &RecordBatch) -> Result<Vec<Record>> {
    (0..batch.num_rows()).map(|row| record(batch, row)).collect()
}

pub(super) fn record(batch: &RecordBatch, row: usize) -> Result<Record> {
    let cells = batch.schema_ref().fields().iter().zip(batch.columns());
    cells.map(|(field, column)| Ok((field.name().clone(), cell(field, column, row)?))).collect()
}

fn cell(field: &Field, column: &ArrayRef, row: usize) -> Result<Value> {
    if column.is_null(row) {
        return Ok(Value::Null);
    }
    let list =
        |item: &Field, items: ArrayRef| (0..items.len()).map(|at| cell(item, &items, at)).collect();
    let text = || array_value_to_string(column, row).map_err(Error::from);
    Ok(match column.data_type() {
        DataType::Struct(fields) => {
            let children = fields.iter().zip(column.as_struct().columns());
            children
                .map(|(field, child)| Ok((field.name().clone(), cell(field, child, row)?)))
                .collect::<Result<Record>>()?
                .into()
        }
        DataType::List(item) => return list(item, column.as_list::<i32>().value(row)),
        DataType::FixedSizeList(item, _) => {
            return list(item, column.as_fixed_size_list().value(row));
        }
        DataType::Binary => STANDARD.encode(column.as_binary::<i32>().value(row)).into(),
        DataType::LargeBinary => STANDARD.encode(column.as_binary::<i64>().value(row)).into(),
        DataType::Float32 => number(column.as_primitive::<Float32Type>().value(row)),
        DataType::Float64 => column.as_primitive::<Float64Type>().value(row).into(),
        DataType::Timestamp(_, None) => format!("{}Z", text()?).into(),
        // A direct writer may have stored text that is no JSON.
        other if other.is_integer() || *other == DataType::Boolean || field.name() == METADATA => {
            let text = text()?;
            serde_json::from_str(&text).unwrap_or(text.into())
        }
        _ => text()?.into(),
    })
}

/// Converts by way of the shortest decimal form, so that 0.1 does not become 0.10000000149011612.
fn number(value: f32) -> Value {
    value.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}
