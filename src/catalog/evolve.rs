//! Partition evolution: adds a partition spec to a namespace. Existing partitions keep their spec.

use super::target::Target;
use super::task::change_layout;
use crate::error::Result;
use crate::partition::SpecText;

/// Adds the next spec, and returns its id and its JSON. No row is rewritten.
pub async fn evolve(target: &Target, next: SpecText) -> Result<(u32, String)> {
    let partitioned = target.whole_namespace("a spec holds")?;
    let depth = partitioned.depth;
    let limits = target.catalog.limits;
    let spec = partitioned.view.layout.evolved(&next, depth, &limits)?.newest;
    change_layout(&partitioned.view, move |layout| layout.evolved(&next, depth, &limits)).await?;
    Ok((spec.id, spec.to_json()?))
}

/// The id that the next spec must have.
pub fn next_spec_id(target: &Target) -> Result<u32> {
    Ok(target.partitioned()?.view.layout.newest.id + 1)
}
