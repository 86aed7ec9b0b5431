//! The record of batches in progress, by which any replica finishes or undoes one after a crash.
//!
//! A batch's state is in the root manifest's metadata, so the commit that changes its rows is also
//! the one that decides it. It goes from open to committed or aborted and never back; a batch with
//! no state counts as aborted. What follows the decision is in a file, and is safe to do again.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::{StreamExt, stream};
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::catalog::{Catalog, GRACE};
use crate::error::{Error, Result};
use crate::manifest::{Edit, Entry, Snapshot};
use crate::query::FAN_OUT;
use crate::storage::Location;

pub const BATCHES: &str = "pennon.batches";

/// How long an aborted batch is watched, since a write of its stalled owner may land late.
const WATCH: Duration = Duration::from_mins(10);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Open,
    Committed,
    Aborted,
}

#[derive(Serialize, Deserialize)]
struct Record {
    state: State,
    began: DateTime<Utc>,
}

/// What a batch does outside the root manifest. Locations are as that manifest would store them.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    pub held: Vec<(Chain, u64)>,
    /// Each version with its ETag, so that a later one of the same number is left alone.
    pub deleted: Vec<(Chain, BTreeMap<u64, Option<String>>)>,
    /// The folders of deregistered tables.
    pub hidden: Vec<String>,
}

/// One branch of one table.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Chain {
    pub location: String,
    pub branch: Option<String>,
}

fn records(root: &Snapshot) -> Result<BTreeMap<String, Record>> {
    let text = root.metadata().get(BATCHES).map_or("{}", String::as_str);
    serde_json::from_str(text).map_err(Error::internal)
}

fn change<T>(root: &mut Edit, how: impl FnOnce(&mut BTreeMap<String, Record>) -> T) -> Result<T> {
    let mut records = records(root)?;
    let outcome = how(&mut records);
    root.set_metadata(BATCHES, &serde_json::to_string(&records).map_err(Error::internal)?);
    Ok(outcome)
}

/// Gives an open batch the state `wanted`, and says whether it is committed.
fn decide(root: &mut Edit, batch: Uuid, wanted: State) -> Result<bool> {
    change(root, |records| {
        records.get_mut(&batch.to_string()).is_some_and(|record| {
            if record.state == State::Open {
                record.state = wanted;
            }
            record.state == State::Committed
        })
    })
}

/// Marks a batch as committed, as part of the commit that changes its rows.
pub fn mark_committed(root: &mut Edit, batch: Uuid) -> Result<()> {
    let late =
        || Error::Conflict("the batch took too long and was undone; send a smaller one".into());
    decide(root, batch, State::Committed)?.then_some(()).ok_or_else(late)
}

impl Catalog {
    fn plan_file(&self, batch: Uuid) -> (Location, Location) {
        let folder = self.storage.state("batches");
        (folder.child(&format!("{batch}.json")), folder)
    }

    /// Records a batch, before it holds anything.
    pub async fn open_batch(&self, plan: &Plan) -> Result<Uuid> {
        let (batch, began, state) = (Uuid::new_v4(), Utc::now(), State::Open);
        let add = move |records: &mut BTreeMap<_, _>| {
            records.insert(batch.to_string(), Record { state, began });
        };
        self.manifest().commit(move |root| change(root, add)).await?;
        let (file, folder) = self.plan_file(batch);
        let json = serde_json::to_vec(plan).map_err(Error::internal)?;
        folder.store().put(file.path(), json.into()).await?;
        Ok(batch)
    }

    /// Aborts a batch unless it is committed, and says whether it is.
    pub async fn close_batch(&self, batch: Uuid) -> Result<bool> {
        self.manifest().commit(move |root| decide(root, batch, State::Aborted)).await
    }

    /// Carries out the plan of a committed batch, or takes back what an aborted one holds.
    pub async fn settle_batch(&self, batch: Uuid, plan: &Plan, committed: bool) -> Result<()> {
        let table = |chain: &Chain| {
            self.tables.at(&self.storage.locate(self.storage.root(), &chain.location)?)
        };
        let releases = plan.held.iter().map(|(chain, number)| async move {
            table(chain)?.release(chain.branch.as_deref(), *number, batch, committed).await
        });
        // One table that fails must not keep the others held.
        let releases = stream::iter(releases.collect::<Vec<_>>()).buffer_unordered(FAN_OUT);
        releases.collect::<Vec<_>>().await.into_iter().collect::<Result<()>>()?;
        if !committed {
            return Ok(());
        }
        for (chain, planned) in &plan.deleted {
            let (table, branch) = (table(chain)?, chain.branch.as_deref());
            let mut doomed = table.versions(branch).await?;
            doomed.retain(|version| planned.get(&version.number) == Some(&version.e_tag));
            table.delete_versions(branch, &doomed).await?;
        }
        for folder in &plan.hidden {
            if self.manifest().latest().await?.table_at(folder).is_none() {
                self.hide_folder(&Entry::table("", folder)).await?;
            }
        }
        Ok(())
    }

    /// Drops the record of a batch that is settled. What fails here is left to the sweeper.
    pub async fn forget_batch(&self, batch: Uuid) {
        let (file, folder) = self.plan_file(batch);
        let forget = async {
            match folder.store().delete(file.path()).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
            let remove =
                move |records: &mut BTreeMap<_, _>| records.remove(&batch.to_string()).is_some();
            self.manifest().commit(move |root| change(root, remove)).await
        };
        if let Err(cause) = forget.await {
            postponed(&cause);
        }
    }

    /// Settles the batches that their owners have left.
    pub async fn finish_batches(&self) {
        let found = self.manifest().latest().await.and_then(|root| records(&root));
        for (id, record) in found.inspect_err(postponed).unwrap_or_default() {
            let age = (Utc::now() - record.began).to_std().unwrap_or_default();
            if age > GRACE
                && let Ok(batch) = id.parse()
                && let Err(cause) = self.finish_batch(batch, age).await
            {
                postponed(&cause);
            }
        }
    }

    async fn finish_batch(&self, batch: Uuid, age: Duration) -> Result<()> {
        let committed = self.close_batch(batch).await?;
        let (file, folder) = self.plan_file(batch);
        let plan = match folder.store().get(file.path()).await {
            Ok(found) => serde_json::from_slice(&found.bytes().await?).map_err(Error::internal)?,
            Err(object_store::Error::NotFound { .. }) => Plan::default(),
            Err(error) => return Err(error.into()),
        };
        let settled = self.settle_batch(batch, &plan, committed).await;
        let is_over = match &settled {
            Ok(()) => committed || age > WATCH,
            Err(Error::Unavailable(_)) => false,
            // A client has damaged its table, and no later try would do better.
            Err(_) => age > WATCH,
        };
        if is_over {
            self.forget_batch(batch).await;
        }
        settled
    }
}

fn postponed(cause: &Error) {
    tracing::warn!(%cause, "finishing a batch failed and will be tried again");
}
