//! The audit trail: a line of JSON for each vend, write, denial and change of keys.
//!
//! A thread of its own writes the lines. None is dropped: while it is far behind, requests are refused.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::{Condvar, Mutex};
use serde::Serialize;

use crate::auth::{Proof, Scope};
use crate::error::{Error, Result};
use crate::id::{Id, SelectorText};

const MAX_WAITING_BYTES: usize = 16 << 20;
/// Lines gather for this long, so that a busy server makes few writes.
const GATHER: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Audit(Option<Arc<Lines>>);

#[derive(Default)]
struct Lines {
    waiting: Mutex<Vec<u8>>,
    arrived: Condvar,
}

/// What is known of a request so far. It never holds a secret, a filter or a row.
#[derive(Default)]
pub struct Facts {
    pub request_id: String,
    pub operation: &'static str,
    pub is_write: bool,
    pub scope: Option<Scope>,
    pub id: Option<Id>,
    /// The key that was made or revoked, the location that was vended, or the gateway's object.
    pub object: Option<String>,
    /// The key that gateway credentials name.
    pub holder: Option<String>,
    /// For a failure that the HTTP status does not show.
    pub status: Option<u16>,
}

#[derive(Serialize)]
struct Event<'a> {
    time: DateTime<Utc>,
    audit: &'a str,
    request_id: &'a str,
    operation: &'a str,
    key_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    via: Option<Proof>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a [String]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    selector: Option<&'a SelectorText>,
    /// What the caller's grants fill in where the id and the selector are silent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    granted: Vec<&'a SelectorText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<&'a str>,
    #[serde(flatten)]
    outcome: Outcome<'a>,
}

#[derive(Serialize, Clone, Copy)]
#[serde(rename_all = "lowercase")]
pub enum Outcome<'a> {
    /// `None` if the client hung up first, in which case a write may still have happened.
    Status(Option<u16>),
    Access(&'a str),
}

impl Audit {
    /// `-` is standard error, and `off` is nowhere.
    pub fn open(path: &Path) -> Result<Self> {
        let mut out: Box<dyn Write + Send> = match path.to_str() {
            Some("off") => return Ok(Self(None)),
            Some("-") => Box::new(std::io::stderr()),
            _ => {
                Box::new(File::options().append(true).create(true).mode(0o600).open(path).map_err(
                    |cause| {
                        Error::invalid(format!(
                            "cannot open --audit-log {}: {cause}",
                            path.display()
                        ))
                    },
                )?)
            }
        };
        let lines = Arc::<Lines>::default();
        let own = lines.clone();
        let writer = move || loop {
            own.arrived.wait_while(&mut own.waiting.lock(), |waiting| waiting.is_empty());
            std::thread::sleep(GATHER);
            let text = own.waiting.lock().clone();
            match out.write_all(&text) {
                Ok(()) => drop(own.waiting.lock().drain(..text.len())),
                Err(cause) => {
                    tracing::error!(%cause, "the audit log cannot be written");
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        };
        std::thread::Builder::new().name("audit".into()).spawn(writer).map_err(Error::internal)?;
        Ok(Self(Some(lines)))
    }

    fn waiting_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |lines| lines.waiting.lock().len())
    }

    pub(super) fn require_room(&self) -> Result<()> {
        let refusal = || Error::Upstream("the audit log cannot keep up; try again shortly".into());
        (self.waiting_bytes() < MAX_WAITING_BYTES).then_some(()).ok_or_else(refusal)
    }

    /// Waits a moment for the lines that are not yet written.
    pub async fn flush(&self) {
        for _ in 0..100 {
            if self.waiting_bytes() > 0 {
                tokio::time::sleep(GATHER).await;
            }
        }
    }

    pub(super) fn record(&self, kind: &str, facts: &Facts, object: Option<&str>, outcome: Outcome) {
        let Some(lines) = &self.0 else { return };
        let (scope, id) = (facts.scope.as_ref(), facts.id.as_ref());
        let grants =
            scope.zip(id).into_iter().flat_map(|(scope, id)| scope.grants_over(id.segments()));
        let event = Event {
            time: Utc::now(),
            audit: kind,
            request_id: &facts.request_id,
            operation: facts.operation,
            key_id: scope.map(|scope| &*scope.key().id).or(facts.holder.as_deref()),
            via: scope.map(Scope::proof),
            id: id.map(Id::segments),
            selector: id.map(Id::selector).filter(|selector| !selector.0.is_empty()),
            granted: grants.map(|grant| &grant.selector).filter(|it| !it.0.is_empty()).collect(),
            object,
            outcome,
        };
        let Ok(mut line) = serde_json::to_vec(&event) else { return };
        line.push(b'\n');
        lines.waiting.lock().append(&mut line);
        lines.arrived.notify_one();
    }
}

/// A request's facts, which its handler adds to.
#[derive(Clone, Default)]
pub struct Trail(Arc<Mutex<Facts>>);

impl Trail {
    pub fn note<T>(&self, change: impl FnOnce(&mut Facts) -> T) -> T {
        change(&mut self.0.lock())
    }
}

/// Records a request when it is dropped, so also if the client hangs up.
pub(super) struct Pending<'a> {
    pub audit: &'a Audit,
    pub trail: Trail,
    pub status: Option<u16>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let facts = self.trail.0.lock();
        let status = facts.status.or(self.status);
        let kind = match (status, facts.operation) {
            (Some(401 | 403), _) => "denial",
            (_, "CreateKey" | "RevokeKey" | "CreateToken") => "key",
            _ if facts.is_write => "write",
            _ => return,
        };
        self.audit.record(kind, &facts, facts.object.as_deref(), Outcome::Status(status));
    }
}
