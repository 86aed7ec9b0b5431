//! Holds storage and the record of a run against the rules, while no operation is under way.
//!
//! The audit has a replica of its own. To read through the others would keep their caches fresh,
//! and a replica that has fallen behind is where many faults begin.

use std::collections::{BTreeSet, HashMap};

use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use lance_table::io::commit::{ManifestLocation, ManifestNamingScheme, VERSIONS_DIR};
use lance_table::io::deletion::deletion_file_path;
use lance_table::io::manifest::{read_manifest, read_manifest_indexes};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use super::cluster::Replica;
use super::findings::Rule;
use super::model::{Effect, Event, NEVER, Times, torn_write, unexplained_keys};
use super::operations::{Checkpoint, Run, resume_task, sweep};
use super::plan::Shape;
use super::rows::{self, Key, Row};
use crate::catalog::{TableHandle, Task};
use crate::data;
use crate::dataset::Revision;
use crate::error::Result;
use crate::maintenance::finish_drops::collect_due_tombstones;
use crate::page::Paging;

/// One for each tenant, and above every key of a plan.
const LAST_KEYS: [Key; 2] = [1000, 1001];
const LAST_WRITE: usize = 1000;

pub struct Auditor<'a> {
    run: &'a Run<'a>,
    replica: Replica,
    /// The files that each manifest names, by its path and its entity tag.
    named_files: HashMap<(Path, Option<String>), Vec<Path>>,
}

fn version_of(file: &ObjectMeta) -> Option<u64> {
    let name = file.location.filename().filter(|name| name.ends_with(".manifest"))?;
    ManifestNamingScheme::V2.parse_version(name)
}

async fn handles(replica: &Replica) -> Result<Vec<TableHandle>> {
    replica.target(None).await?.handles(None)
}

impl<'a> Auditor<'a> {
    pub fn new(run: &'a Run<'a>) -> Self {
        Self { run, replica: run.cluster.healthy_replica("auditor"), named_files: HashMap::new() }
    }

    pub async fn after_round(&mut self) -> Result<()> {
        self.check_files().await?;
        self.check_heads(&self.replica).await?;
        let rows = self.read(&self.replica).await?;
        self.note_checkpoints(rows).await?;
        self.close_finished_tasks().await?;
        if self.run.cluster.setup.has_hints {
            self.make_hints_stale().await?;
        }
        Ok(())
    }

    /// Once storage behaves, a new replica finishes what is open, and the table is in working order.
    pub async fn at_the_end(&mut self) -> Result<()> {
        let run = self.run;
        let cluster = &self.run.cluster;
        cluster.journal.note("the faults end".into());
        cluster.stop_faults();
        for position in 0..cluster.setup.replicas {
            self.check_heads(&cluster.replica(position)).await?;
        }
        let newcomer = cluster.last_replica();
        self.check_heads(&newcomer).await?;
        Box::pin(resume_task(&newcomer)).await?;
        self.close_finished_tasks().await?;
        let began = run.tick();
        newcomer.insert(None, rows::upload(&LAST_KEYS, LAST_WRITE)).await?;
        run.acknowledge(Effect::Put(LAST_KEYS.to_vec(), LAST_WRITE), began);

        if !run.record.lock().erased.is_empty() {
            Box::pin(sweep(&newcomer)).await?;
            collect_due_tombstones(&newcomer.catalog, DateTime::<Utc>::MAX_UTC).await?;
            let everything = self.list(None).await?.into_iter().map(|file| file.location);
            self.check_erased(everything.collect(), "after the second sweep").await?;
        }
        self.check_files().await?;
        self.read(&newcomer).await?;
        let tags = run.record.lock().tags.clone();
        for tag in tags {
            let effect = Effect::Read(newcomer.read(Some(&tag.name)).await?);
            cluster.journal.note(format!("{} holds {effect:?}", tag.name));
            let event = Event { effect, times: Times::Once, began: tag.began, ended: tag.ended };
            run.record.lock().history.push(event);
        }
        Ok(())
    }

    pub fn check_history(&self) {
        let history = &self.run.record.lock().history;
        let findings = self.run.findings;
        for key in unexplained_keys(history) {
            findings
                .add(Rule::Rows, format!("no order of the writes explains the reads of key {key}"));
        }
        let is_atomic =
            !matches!(self.run.cluster.setup.shape, Shape::Partitioned { atomic: false, .. });
        if let Some(write) = torn_write(history).filter(|_| is_atomic) {
            findings.add(Rule::Rows, format!("a read found a part of write {write}"));
        }
    }

    pub async fn note_checkpoints(&self, rows: Vec<Row>) -> Result<()> {
        for handle in handles(&self.replica).await? {
            if let Some(dataset) = handle.open(&Revision::default()).await? {
                let location = handle.location;
                let version = dataset.version_id();
                let checkpoint = Checkpoint { location, version, rows: rows.clone() };
                self.run.record.lock().checkpoints.push(checkpoint);
            }
        }
        Ok(())
    }

    async fn read(&self, replica: &Replica) -> Result<Vec<Row>> {
        let began = self.run.tick();
        let rows = replica.read(None).await?;
        self.run.cluster.journal.note(format!("the audit reads {rows:?}"));
        self.run.acknowledge(Effect::Read(rows.clone()), began);
        Ok(rows)
    }

    /// A drop that failed can have no further effect once the namespace records no task.
    async fn close_finished_tasks(&self) -> Result<()> {
        let target = self.replica.target(None).await?;
        let Some(partitioned) = &target.partitioned else { return Ok(()) };
        if Task::of(&partitioned.view.snapshot)?.is_none() {
            let history = &mut self.run.record.lock().history;
            for event in history.iter_mut().filter(|it| it.times == Times::Any && it.ended == NEVER)
            {
                event.ended = self.run.tick();
            }
        }
        Ok(())
    }

    async fn list(&self, folder: Option<&Path>) -> Result<Vec<ObjectMeta>> {
        Ok(self.run.cluster.storage.list(folder).try_collect().await?)
    }

    async fn listed_versions(&self, handle: &TableHandle) -> Result<BTreeSet<u64>> {
        let files = self.list(Some(handle.location.child(VERSIONS_DIR).path())).await?;
        Ok(files.iter().filter_map(version_of).collect())
    }

    /// Points each hint at the oldest version, as a slow writer's late put of it would.
    async fn make_hints_stale(&self) -> Result<()> {
        for handle in handles(&self.replica).await? {
            if let Some(oldest) = self.listed_versions(&handle).await?.first() {
                let hint = handle.location.child(VERSIONS_DIR).child("latest_version_hint.json");
                let content = format!(r#"{{"version":{oldest}}}"#);
                self.run.cluster.storage.put(hint.path(), content.into()).await?;
            }
        }
        Ok(())
    }

    async fn check_heads(&self, replica: &Replica) -> Result<()> {
        // In an atomic namespace the catalog says which version readers see.
        for handle in handles(replica).await?.iter().filter(|handle| !handle.is_atomic()) {
            let listed = self.listed_versions(handle).await?.last().copied();
            let head = handle.head().await?.map(|head| head.version_id());
            if head != listed {
                let location = handle.location.path();
                let what =
                    format!("the head of {location} is {head:?}, and storage lists {listed:?}");
                self.run.findings.add(Rule::Head, what);
            }
        }
        Ok(())
    }

    /// Checks the files of every version that the server lists.
    async fn check_files(&mut self) -> Result<()> {
        let mut present = BTreeSet::new();
        for handle in handles(&self.replica).await? {
            let stored = self.list(Some(handle.location.path())).await?;
            let main = Revision::default();
            let paging = Paging::new(None, None)?;
            for version in data::list_versions(&handle, &main, false, &paging).await?.items {
                let path = handle.location.join(&version.path)?.path().clone();
                for named in self.files_named_by(&handle, path, version.e_tag).await? {
                    let found = stored.iter().filter(|file| file.location.prefix_matches(&named));
                    let found: Vec<_> = found.map(|file| file.location.clone()).collect();
                    if found.is_empty() {
                        let what = format!("version {} names the missing {named}", version.number);
                        self.run.findings.add(Rule::FilesExist, what);
                    }
                    present.extend(found);
                }
            }
        }
        self.check_erased(present, "in a live version").await
    }

    /// The manifest itself, its data and deletion files, and the folders of its indexes.
    async fn files_named_by(
        &mut self,
        handle: &TableHandle,
        path: Path,
        e_tag: Option<String>,
    ) -> Result<Vec<Path>> {
        let key = (path.clone(), e_tag);
        if let Some(files) = self.named_files.get(&key) {
            return Ok(files.clone());
        }
        let store = handle.store()?.access.store.clone();
        let base = handle.location.path();
        let manifest = read_manifest(&store, &path, None).await?;
        let mut files = vec![path.clone()];
        for fragment in manifest.fragments.iter() {
            let data = fragment.files.iter().map(|file| format!("{base}/data/{}", file.path));
            files.extend(data.map(Path::from));
            let deletions = fragment.deletion_file.iter();
            files.extend(deletions.map(|file| deletion_file_path(base, fragment.id, file)));
        }
        let location = ManifestLocation {
            version: manifest.version,
            path,
            size: None,
            naming_scheme: ManifestNamingScheme::V2,
            e_tag: None,
            identity: None,
        };
        let indexes = read_manifest_indexes(&store, &location, &manifest).await?;
        files.extend(indexes.iter().map(|it| Path::from(format!("{base}/_indices/{}", it.uuid))));
        self.named_files.insert(key, files.clone());
        Ok(files)
    }

    async fn check_erased(&self, files: BTreeSet<Path>, when: &str) -> Result<()> {
        let erased: BTreeSet<_> = self.run.record.lock().erased.iter().copied().collect();
        if erased.is_empty() {
            return Ok(());
        }
        for path in files {
            let bytes = self.run.cluster.storage.get(&path).await?.bytes().await?;
            let text = String::from_utf8_lossy(&bytes);
            let mut markers = erased.iter().map(|row| rows::marker(*row));
            if let Some(marker) = markers.find(|marker| text.contains(marker)) {
                self.run.findings.add(Rule::Erasure, format!("{when}, {path} holds {marker}"));
            }
        }
        Ok(())
    }
}
