//! Lance cannot read the write-ahead log that LanceDB's `enable_rte` turns on.
//!
//! That log is in `_<id>_mem_wal/`. Its index holds the id in a field that the pinned Lance does
//! not know, so Lance looks in `_mem_wal/`, and takes the log for empty.

use lance_table::format::IndexMetadata;
use lance_table::system_index::mem_wal::MEM_WAL_INDEX_NAME;
use prost::encoding::{DecodeContext, decode_key, skip_field, string};

/// The field of `MemWalIndexDetails` that holds the id.
const ID_FIELD: u32 = 13;

/// The folder of the dataset's write-ahead log, if it has one that Lance does not find.
pub fn named_wal_folder(indices: &[IndexMetadata]) -> Option<String> {
    let index = indices.iter().find(|index| index.name == MEM_WAL_INDEX_NAME)?;
    Some(format!("_{}_mem_wal", log_id(&index.index_details.as_ref()?.value)?))
}

fn log_id(mut details: &[u8]) -> Option<String> {
    let mut id = String::new();
    while !details.is_empty() {
        let (field, wire_type) = decode_key(&mut details).ok()?;
        if field == ID_FIELD {
            string::merge(wire_type, &mut id, &mut details, DecodeContext::default()).ok()?;
        } else {
            skip_field(wire_type, field, &mut details, DecodeContext::default()).ok()?;
        }
    }
    Some(id).filter(|id| !id.is_empty())
}

#[cfg(test)]
mod tests {
    use lance_table::format::pb;
    use prost::Message;

    use super::*;

    #[test]
    fn lance_does_not_know_the_id_of_a_log() {
        let written_by_lancedb = b"\x10\x01\x60\x01\x6a\x08f0f08991".as_slice();
        assert_eq!(log_id(written_by_lancedb).as_deref(), Some("f0f08991"));
        let known = pb::MemWalIndexDetails::decode(written_by_lancedb).unwrap();
        assert_eq!(log_id(&known.encode_to_vec()), None);
    }
}
