//! Decides what a repair keeps of a partition. Nothing here changes storage.
//!
//! It keeps the newest version that has the namespace's columns, less its unreadable fragments. It
//! goes back to the last version that is whole if that saves rows, and undoes no change to a fragment
//! that can be read.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use lance::Dataset;
use lance::index::DatasetIndexExt;
use lance_table::format::Fragment;

use super::report::Repair;
use crate::catalog::{self, Catalog, TableHandle, has_missed_changes};
use crate::data;
use crate::dataset::{self, Depth, Fence, Held, Slots};
use crate::error::{Conflict, Error, Result};
use crate::maintenance::misplaced::{Misplaced, find_misplaced};
use crate::maintenance::tasks::{closest_schema, schemas_since};

pub struct Plan {
    pub slots: Slots,
    /// The newest version whose manifest can be used, and the one whose rows are kept.
    pub newest: Option<Arc<Dataset>>,
    pub kept: Option<Arc<Dataset>>,
    lost_versions: Vec<u64>,
    /// These are all of the version that is kept.
    pub broken_fragments: Vec<Fragment>,
    pub broken_indexes: BTreeSet<String>,
    pub extra_columns: Vec<String>,
    pub misplaced: Misplaced,
    pub drops_wal: bool,
    merges_wal: bool,
    /// It has missed changes of schema, so its rows cannot be searched for misplaced ones yet.
    pub is_behind: bool,
    /// The history up to this version is pruned, so that no live version lacks a file.
    pub last_broken_version: Option<u64>,
}

/// What is known of fragments, by their files, so that each is read once for all versions.
#[derive(Default)]
struct Verdicts(HashMap<Examined, bool>);

#[derive(PartialEq, Eq, Hash)]
struct Examined {
    files: Vec<String>,
    deletions: Option<u64>,
    columns: usize,
    has_rows_read: bool,
}

impl Verdicts {
    /// The fragments that can be read without the `ignored` columns, and those that cannot.
    async fn sort(
        &mut self,
        version: &Dataset,
        ignored: &[String],
        depth: Depth,
    ) -> Result<(Vec<Fragment>, Vec<Fragment>)> {
        let columns = dataset::without_columns(version.schema(), ignored);
        let (mut whole, mut broken) = (Vec::new(), Vec::new());
        for fragment in version.fragments().iter() {
            let key = Examined {
                files: fragment.files.iter().map(|file| file.path.clone()).collect(),
                deletions: fragment.deletion_file.as_ref().map(|it| it.id),
                columns: columns.fields.len(),
                has_rows_read: depth == Depth::Rows,
            };
            let verdict = match self.0.get(&key) {
                Some(known) => *known,
                None => {
                    is_broken(dataset::verify_fragment(version, fragment, &columns, depth).await)?
                }
            };
            self.0.insert(key, verdict);
            if verdict { &mut broken } else { &mut whole }.push(fragment.clone());
        }
        Ok((whole, broken))
    }
}

fn is_broken(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(fault) if fault.is_damage() => Ok(true),
        outcome => outcome.map(|()| false),
    }
}

async fn broken_indexes(version: &Dataset, depth: Depth) -> Result<BTreeSet<String>> {
    let mut broken = BTreeSet::new();
    for index in version.load_indices().await?.iter() {
        if is_broken(dataset::verify_index(version, index, depth).await)? {
            broken.insert(index.name.clone());
        }
    }
    Ok(broken)
}

fn live_rows(fragments: &[Fragment]) -> usize {
    fragments.iter().filter_map(|it| it.num_rows().or(it.physical_rows)).sum()
}

impl Plan {
    /// `None` if the partition needs no repair.
    pub async fn of(catalog: &Catalog, handle: &TableHandle) -> Result<Option<Self>> {
        let fence = handle.fence().await;
        let moving = catalog::moving(&handle.partition()?.0.snapshot)?;
        let mut held = Held {
            by_repartition: moving.as_deref() == Some(handle.entry.id()),
            by_batch: data::has_open_batches(catalog).await?,
        };
        let mut plan = Self::survey(handle, held).await?;
        if plan.is_empty() {
            return Ok(None);
        }
        if plan.newest.as_ref().is_some_and(|newest| dataset::is_sealed(newest.manifest())) {
            // The seal keeps writes out of rows that are being copied, so it stays if they can be.
            if handle.diagnose(Depth::Rows).await.is_ok() {
                return Ok(None);
            }
            // No commit can follow a seal. The repartition seals the repaired partition again.
            held.by_repartition = false;
            plan = Self::survey(handle, held).await?;
        }
        // What the collector took meanwhile was no damage.
        if handle.refreshed().await?.fence().await != fence {
            return Err(Error::Conflict(Conflict::StaleBase));
        }
        Ok(Some(plan))
    }

    async fn survey(handle: &TableHandle, held: Held) -> Result<Self> {
        let slots = Slots::survey(handle.store()?, held).await?;
        let mut plan = Self {
            slots,
            newest: None,
            kept: None,
            lost_versions: Vec::new(),
            broken_fragments: Vec::new(),
            broken_indexes: BTreeSet::new(),
            extra_columns: Vec::new(),
            misplaced: Misplaced::default(),
            drops_wal: false,
            merges_wal: false,
            is_behind: has_missed_changes(&handle.entry),
            last_broken_version: None,
        };
        plan.search_history(handle).await?;
        let Some(kept) = plan.kept.clone() else { return Ok(plan) };
        plan.broken_indexes = broken_indexes(&kept, Depth::Rows).await?;
        match dataset::has_unmerged_wal(&*handle.store()?, &kept).await {
            Err(fault) if fault.is_damage() => plan.drops_wal = true,
            has_rows => plan.merges_wal = has_rows?,
        }
        let mut whole = kept.fragments().to_vec();
        whole.retain(|fragment| !plan.broken_fragments.contains(fragment));
        if !plan.is_behind {
            plan.misplaced = find_misplaced(&handle.masked(kept), &whole).await?;
        }
        Ok(plan)
    }

    /// Goes through the live versions, newest first.
    async fn search_history(&mut self, handle: &TableHandle) -> Result<()> {
        let schemas = schemas_since(handle)?;
        let pin = catalog::read_version(&handle.entry).filter(|_| handle.is_atomic());
        let mut verdicts = Verdicts::default();
        let mut is_settled = false;
        let mut salvage = Vec::new();
        let mut live = Vec::new();
        for location in self.slots.usable.iter().rev() {
            let number = location.version;
            if let Some(newest) = &self.newest {
                if number < Fence::of(newest.manifest()).collected_before {
                    break;
                }
                if catalog::unpublished(newest).iter().any(|it| (it.0..=it.1).contains(&number)) {
                    continue;
                }
            } else if handle.is_atomic() && Some(number) > pin {
                continue;
            }
            let version = self.slots.open(location).await?;
            self.newest.get_or_insert_with(|| version.clone());
            live.push(number);

            if self.last_broken_version.is_none()
                && !(verdicts.sort(&version, &[], Depth::Files).await?.1.is_empty()
                    && broken_indexes(&version, Depth::Files).await?.is_empty())
            {
                self.last_broken_version = Some(number);
            }
            let extra = closest_schema(&schemas, version.schema()).filter(|_| !is_settled);
            let Some((_, extra_columns)) = extra else { continue };
            let (whole, broken) = verdicts.sort(&version, &extra_columns, Depth::Rows).await?;
            if !broken.is_empty() {
                self.last_broken_version = self.last_broken_version.max(Some(number));
            }
            let is_first = self.kept.is_none();
            let saves_rows = broken.is_empty()
                && salvage.iter().all(|fragment| whole.contains(fragment))
                && live_rows(&whole) > live_rows(&salvage);
            // Going further back would undo a change to rows that can be read.
            is_settled = broken.is_empty() || (!is_first && whole != salvage);
            if is_first || saves_rows {
                salvage = whole;
                self.kept = Some(version);
                self.broken_fragments = broken;
                self.extra_columns = extra_columns;
            }
        }
        let kept = self.kept.as_ref().map(|kept| kept.version_id());
        live.extend(self.slots.junk.iter().map(|junk| junk.version));
        live.retain(|number| Some(*number) > kept);
        live.sort_unstable();
        self.lost_versions = live;
        // A junk manifest becomes a copy of the version below it, which may be the broken one.
        if let Some(broken) = &mut self.last_broken_version {
            let next = self.slots.usable.iter().find(|it| it.version > *broken);
            let copies = self.slots.replaced().map(|junk| junk.version);
            let copies = copies.filter(|it| next.is_none_or(|next| *it < next.version));
            *broken = copies.fold(*broken, u64::max);
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        let mut report = Repair::default();
        self.describe(&mut report);
        report.actions.is_empty()
    }

    /// Adds to a report, which may hold what an earlier attempt has done.
    pub fn describe(&self, report: &mut Repair) {
        let lost_rows = live_rows(&self.broken_fragments) as u64;
        let junk: Vec<_> = self.slots.junk.iter().map(|junk| junk.version).collect();
        let lost = &self.lost_versions;
        let Misplaced { mislabelled, foreign, .. } = self.misplaced;
        let going_back = match &self.kept {
            Some(kept) => format!("goes back to version {}", kept.version_id()),
            None => "starts again with no rows, since no version has its columns".into(),
        };
        let actions = [
            (!junk.is_empty(), format!("replaces the unusable manifests of versions {junk:?}")),
            (
                !lost.is_empty(),
                format!("{going_back}, and undoes what versions {lost:?} wrote or deleted"),
            ),
            (
                !self.broken_fragments.is_empty(),
                format!("gives up {lost_rows} rows whose files are missing or unreadable"),
            ),
            (
                !self.broken_indexes.is_empty(),
                format!("drops the unreadable indexes {:?}", self.broken_indexes),
            ),
            (
                !self.extra_columns.is_empty(),
                format!("drops the columns {:?}, which the namespace lacks", self.extra_columns),
            ),
            (self.drops_wal, "gives up the rows of an unreadable write-ahead log".into()),
            (self.merges_wal, "merges the write-ahead log".into()),
            (self.is_behind, "takes the changes of schema that it has missed".into()),
            (mislabelled > 0, format!("gives {mislabelled} rows the keys of this partition")),
            (foreign > 0, format!("deletes {foreign} rows that belong in other partitions")),
            (
                self.last_broken_version.is_some(),
                format!(
                    "prunes the history up to version {}, which is not whole",
                    self.last_broken_version.unwrap_or(0)
                ),
            ),
        ];
        add_new(
            &mut report.actions,
            actions.into_iter().filter_map(|(is_due, it)| is_due.then_some(it)),
        );
        add_new(&mut report.lost_versions, lost.iter().copied());
        add_new(&mut report.lost_columns, self.extra_columns.iter().cloned());
        add_new(&mut report.lost_indexes, self.broken_indexes.iter().cloned());
        report.lost_rows = report.lost_rows.max(lost_rows + foreign);
    }
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, items: impl Iterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
