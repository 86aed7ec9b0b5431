//! Runs a plan: each round's operations beside one another, and an audit after it.
//!
//! A stopped operation waits for what the others do, and not for a time, so that a seed finds the
//! same race on a fast machine and on a slow one.

use std::time::Duration;

use futures::future::join_all;
use lance_table::io::commit::VERSIONS_DIR;
use object_store::path::Path;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::audit::Auditor;
use super::cluster::Cluster;
use super::findings::{Findings, Rule};
use super::model::Effect;
use super::operations::Run;
use super::plan::{DirectCommit, Plan, Point, Round, Stop};
use super::rows::FIRST_KEYS;
use crate::format::STATE_DIR;
use crate::manifest::MANIFEST_DIR;
use crate::storage::faulty::{Breakpoint, Journal, Moment};

/// When nobody makes a request for this long, the clients are waiting for the stopped operation.
const IDLE: Duration = Duration::from_millis(400);
const RUN_TIMEOUT: Duration = Duration::from_mins(2);

pub async fn simulate(plan: Plan, findings: &Findings, journal: &Journal) {
    journal.note(format!("{:?}", plan.setup));
    let run = Run::new(Cluster::start(plan.setup, journal.clone()).await, findings);
    run.acknowledge(Effect::Put(FIRST_KEYS.concat(), 0), run.tick());
    let mut auditor = Auditor::new(&run);
    let rounds = async {
        auditor.note_checkpoints(FIRST_KEYS.concat().iter().map(|key| (*key, 0)).collect()).await?;
        for round in &plan.rounds {
            journal.note(format!("a round begins, with {:?}", round.stop));
            run_round(&run, round).await;
            run.cluster.wait_for_late_writes().await;
            Box::pin(auditor.after_round()).await?;
        }
        Box::pin(auditor.at_the_end()).await
    };
    match timeout(RUN_TIMEOUT, rounds).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => findings.add(Rule::Progress, format!("the audit got {error:?}")),
        Err(_) => findings.add(Rule::Progress, "the run did not end"),
    }
    auditor.check_history();
}

async fn run_round(run: &Run<'_>, round: &Round) {
    let clients = async {
        let client = async |steps: &Vec<_>| {
            for step in steps {
                run.perform(step).await;
            }
        };
        join_all(round.clients.iter().map(client)).await;
        if let Some(last) = &round.last {
            run.perform(last).await;
        }
    };
    let Some(stop) = round.stop else {
        tokio::join!(run.perform(&round.lead), clients);
        return;
    };

    let is_servers_turn = run.cluster.setup.direct == Some(DirectCommit::ThroughServer)
        && stop.point != Point::AfterFile;
    let store = if round.lead.operation.is_direct() && !is_servers_turn {
        run.direct_store.clone()
    } else {
        run.cluster.replica(round.lead.replica).store
    };
    let breakpoint = breakpoint(stop);
    store.set_breakpoint(Some(breakpoint.clone()));
    let lead_ended = CancellationToken::new();
    let lead = async {
        run.perform(&round.lead).await;
        lead_ended.cancel();
    };
    let others = async {
        lead_ended.run_until_cancelled(breakpoint.reached.cancelled()).await;
        store.set_breakpoint(None);
        if stop.crashes && breakpoint.reached.is_cancelled() {
            run.cluster.crash(round.lead.replica);
            breakpoint.released.cancel();
        }
        let clients = async {
            clients.await;
            breakpoint.released.cancel();
        };
        let release_if_idle = async {
            breakpoint.released.run_until_cancelled(until_idle(&run.cluster)).await;
            breakpoint.released.cancel();
        };
        tokio::join!(clients, release_if_idle);
    };
    tokio::join!(lead, others);
}

async fn until_idle(cluster: &Cluster) {
    loop {
        let before = cluster.requests();
        sleep(IDLE).await;
        if cluster.requests() == before {
            return;
        }
    }
}

fn is_in(path: &Path, folders: &[&str]) -> bool {
    path.parts().any(|part| folders.contains(&part.as_ref()))
}

fn is_of_dataset(path: &Path) -> bool {
    !is_in(path, &[MANIFEST_DIR, STATE_DIR]) && path.extension() != Some("probe")
}

fn is_manifest(path: &Path) -> bool {
    is_in(path, &[VERSIONS_DIR]) && path.extension() == Some("manifest")
}

fn breakpoint(stop: Stop) -> Breakpoint {
    type Test = fn(&Path) -> bool;
    let is_file: Test =
        |path| is_of_dataset(path) && is_in(path, &["data", "_deletions", "_indices"]);
    let is_version: Test = |path| is_of_dataset(path) && is_manifest(path);
    let (moment, matches): (Moment, Test) = match stop.point {
        Point::AfterFile => (Moment::AfterPut, is_file),
        Point::BeforeCommit => (Moment::BeforePut, is_version),
        Point::AfterCommit => (Moment::AfterPut, is_version),
        Point::BeforeCatalogCommit => {
            (Moment::BeforePut, |path| is_in(path, &[MANIFEST_DIR]) && is_manifest(path))
        }
        Point::BeforeTag => (Moment::BeforePut, |path| is_in(path, &["tags"])),
        Point::BeforeRead => (Moment::BeforeGet, is_file),
        Point::BeforeDelete => (Moment::BeforeDelete, is_of_dataset),
    };
    let reached = CancellationToken::new();
    let released = CancellationToken::new();
    Breakpoint { moment, matches, skip: stop.skip, reached, released }
}
