//! Work on an atomic namespace whose versions are collected before it gets to their partitions.
//!
//! Seeds seldom come to that, so it is arranged here.

use std::time::Duration;

use super::cluster::{Cluster, Replica};
use super::operations::{btree_on, collect};
use super::plan::{SHORT, Setup, Shape};
use super::rows;
use crate::catalog::Target;
use crate::data;
use crate::dataset::{CollectorOptions, Revision};
use crate::maintenance::optimize;
use crate::storage::faulty::{Faults, Journal};

async fn overtaken_target() -> (Replica, Target) {
    let setup = Setup {
        seed: 0,
        shape: Shape::Partitioned { atomic: true, shared: false },
        replicas: 1,
        has_hints: false,
        direct: None,
        collector: CollectorOptions { slot_lease: SHORT, ..CollectorOptions::new(SHORT) },
        faults: Faults::default(),
    };
    let replica = Cluster::start(setup, Journal::default()).await.replica(0);
    let target = replica.target(None).await.unwrap();
    replica.insert(None, rows::upload(&[10, 11], 1)).await.unwrap();
    collect(&replica).await.unwrap();
    (replica, target)
}

#[tokio::test]
async fn optimize_goes_on_with_the_latest_versions() {
    let (replica, target) = Box::pin(overtaken_target()).await;
    let before = replica.read(None).await.unwrap();
    Box::pin(optimize(&target, Duration::ZERO)).await.unwrap();
    assert_eq!(replica.read(None).await.unwrap(), before);
}

#[tokio::test]
async fn an_index_is_built_on_the_latest_versions() {
    let (replica, target) = Box::pin(overtaken_target()).await;
    let main = Revision::default();
    Box::pin(data::create_index(&target, &main, btree_on("id"), true)).await.unwrap();
    let indexes = data::list_indexes(&replica.target(None).await.unwrap(), &main).await.unwrap();
    assert_eq!(indexes.iter().map(|it| it.num_unindexed_rows).collect::<Vec<_>>(), [Some(0)]);
}
