//! The report of a repair.

use serde::Serialize;
use utoipa::ToSchema;

/// What a repair did to one partition, or would do.
#[derive(Default, Serialize, ToSchema)]
pub struct Repair {
    /// The partition's selector.
    pub partition: String,
    /// What is changed and what is given up, in words.
    pub actions: Vec<String>,
    /// The versions whose changes are given up.
    pub lost_versions: Vec<u64>,
    /// The rows of the version that is kept which are given up.
    pub lost_rows: u64,
    pub lost_columns: Vec<String>,
    pub lost_indexes: Vec<String>,
    /// Why the repair of this partition did not finish.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}
