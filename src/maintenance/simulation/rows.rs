//! The simulation's rows. Each holds a marker that names its key and the write that made it.
//!
//! No two rows ever have the same marker, so a search of a file's bytes tells which rows it holds.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use futures::TryStreamExt;

use crate::dataset::Rows;
use crate::error::Result;

pub type Key = i64;
/// The number of the operation that wrote a row. The table starts with rows of write 0.
pub type Write = usize;
pub type Row = (Key, Write);
pub type Tenant = &'static str;

pub const TENANTS: [Tenant; 2] = ["acme", "globex"];
/// The rows that the table starts with, as two inserts so that there is something to compact.
pub const FIRST_KEYS: [[Key; 4]; 2] = [[0, 1, 2, 3], [4, 5, 6, 7]];

pub fn tenant_of(key: Key) -> Tenant {
    TENANTS[usize::from(key % 2 == 1)]
}

pub fn marker((key, write): Row) -> String {
    format!("<row {key} of write {write}>")
}

pub fn schema() -> SchemaRef {
    Arc::new(Schema::new(vec![
        Field::new("id", DataType::Int64, true),
        Field::new("tenant", DataType::Utf8, true),
        Field::new("marker", DataType::Utf8, true),
    ]))
}

pub fn batch(keys: &[Key], write: Write) -> RecordBatch {
    let ids = Int64Array::from(keys.to_vec());
    let tenants = StringArray::from_iter_values(keys.iter().map(|key| tenant_of(*key)));
    let markers = StringArray::from_iter_values(keys.iter().map(|key| marker((*key, write))));
    RecordBatch::try_new(schema(), vec![Arc::new(ids), Arc::new(tenants), Arc::new(markers)])
        .unwrap()
}

pub fn upload(keys: &[Key], write: Write) -> Rows {
    Rows::of(schema(), vec![batch(keys, write)])
}

pub fn has_key_in(keys: &[Key]) -> String {
    let keys: Vec<_> = keys.iter().map(Key::to_string).collect();
    format!("id IN ({})", keys.join(", "))
}

/// The rows of a reply, in order.
pub async fn download(rows: Rows) -> Result<Vec<Row>> {
    let mut found = Vec::new();
    for batch in rows.batches.try_collect::<Vec<_>>().await? {
        let keys = batch["id"].as_primitive::<Int64Type>();
        for (key, text) in keys.iter().zip(batch["marker"].as_string::<i32>()) {
            let key = key.unwrap();
            let text = text.unwrap();
            let write = text.trim_end_matches('>').rsplit(' ').next().unwrap().parse().unwrap();
            assert_eq!(text, marker((key, write)), "a row has the columns of two");
            found.push((key, write));
        }
    }
    found.sort_unstable();
    Ok(found)
}
