//! Which records are hidden: the expired, the retired, the superseded and the tombstones.
//!
//! A record is superseded if it says so, or if another of the same owner names it in `supersedes_id`.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, BooleanArray};
use arrow::util::display::array_value_to_string;
use chrono::Utc;
use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::scalar::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};
use moka::future::Cache;

use super::filters::predicate;
use super::{ID, Store};
use crate::dataset::MaskedDataset;
use crate::error::{Error, Result};
use crate::runtime::MAX_CONCURRENCY;
use crate::sql::Filter;

pub(super) const SUPERSEDES: &str = "supersedes_id";
pub(super) const SUPERSEDED_BY: &str = "superseded_by_id";
pub(super) const CONTENT_TYPE: &str = "content_type";
pub(super) const STATUS: &str = "lifecycle_status";
const EXPIRES_AT: &str = "expires_at";
const RETIRED_AT: &str = "retired_at";
pub(super) const COLUMNS: [&str; 6] =
    [SUPERSEDES, SUPERSEDED_BY, CONTENT_TYPE, STATUS, EXPIRES_AT, RETIRED_AT];

const TOMBSTONE: &str = "application/vnd.lance-context.tombstone";
/// A contradicted record is disputed and still shown.
const SHOWN_STATUSES: [&str; 2] = ["active", "contradicted"];
const CACHE_BYTES: u64 = 64 << 20;

/// By a dataset's URI, the time of its version, and the owner's columns.
type Version = (String, u128, Vec<String>);

static SURVEYS: LazyLock<Cache<Version, Arc<Survey>>> = LazyLock::new(|| {
    let bytes = |_: &_, survey: &Arc<Survey>| {
        let texts = survey
            .superseded
            .iter()
            .flatten()
            .map(|text| 32 + text.as_ref().map_or(0, String::len));
        u32::try_from(texts.sum::<usize>() + 512).unwrap_or(u32::MAX)
    };
    Cache::builder().max_capacity(CACHE_BYTES).weigher(bytes).build()
});

/// The cells of one row in some columns, as text.
pub(super) type Key = Vec<Option<String>>;

/// Which of the hidden records a read asks for.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Shown {
    pub expired: bool,
    /// Also the superseded and the tombstones.
    pub retired: bool,
}

/// What a dataset holds that may be hidden. Most hold nothing, and are then read without a filter.
#[derive(Default)]
struct Survey {
    has_expiry: bool,
    has_retired: bool,
    /// The id and owner of each record that another supersedes.
    superseded: Vec<Key>,
}

pub(super) fn keys(columns: &[ArrayRef]) -> Result<Vec<Key>> {
    let cell = |column: &ArrayRef, row| {
        column.is_valid(row).then(|| array_value_to_string(column, row)).transpose()
    };
    let key = |row| Ok(columns.iter().map(|column| cell(column, row)).collect::<Result<_, _>>()?);
    (0..columns.first().map_or(0, |column| column.len())).map(key).collect()
}

pub(super) fn keys_in(batch: &arrow::array::RecordBatch, names: &[String]) -> Result<Vec<Key>> {
    let column = |name: &String| {
        batch.column_by_name(name).cloned().ok_or_else(|| Error::internal("a lost column"))
    };
    keys(&names.iter().map(column).collect::<Result<Vec<_>>>()?)
}

pub(super) fn is_expired() -> Expr {
    let now = ScalarValue::TimestampMicrosecond(Some(Utc::now().timestamp_micros()), None);
    ident(EXPIRES_AT).is_not_null().and(ident(EXPIRES_AT).lt_eq(lit(now)))
}

fn is_replaced() -> Expr {
    ident(CONTENT_TYPE).eq(lit(TOMBSTONE)).or(ident(SUPERSEDED_BY).is_not_null())
}

fn is_retired() -> Expr {
    let has_other_status = ident(STATUS).in_list(SHOWN_STATUSES.map(lit).into(), true);
    is_replaced().or(has_other_status).or(ident(RETIRED_AT).is_not_null())
}

impl Store {
    /// The test for the records that a read shows, if any are hidden.
    pub(super) async fn visible(
        &self,
        members: &[MaskedDataset],
        shown: Shown,
    ) -> Result<Option<Expr>> {
        let surveys = self.surveys(members).await?;
        let mut hidden = Vec::new();
        if !shown.expired && surveys.iter().any(|it| it.has_expiry) {
            hidden.push(is_expired());
        }
        if !shown.retired {
            hidden.extend(surveys.iter().any(|it| it.has_retired).then(is_retired));
            hidden.extend(self.is_superseded(&surveys)?);
        }
        Ok(hidden.into_iter().reduce(Expr::or).map(|hidden| !hidden))
    }

    /// The test for the records that an upsert may replace.
    pub(super) async fn is_current(&self, members: &[MaskedDataset]) -> Result<Expr> {
        let superseded = self.is_superseded(&self.surveys(members).await?)?;
        Ok(!superseded.into_iter().fold(is_replaced(), Expr::or))
    }

    fn is_superseded(&self, surveys: &[Arc<Survey>]) -> Result<Option<Expr>> {
        let all: HashSet<Key> = surveys.iter().flat_map(|it| &it.superseded).cloned().collect();
        if all.is_empty() {
            return Ok(None);
        }
        let names = self.with_owner(ID);
        let fields = names.iter().map(|name| self.layout.arrow_schema.field_with_name(name));
        let test = move |columns: &[ArrayRef]| {
            Ok(keys(columns)?.iter().map(|key| Some(all.contains(key))).collect::<BooleanArray>())
        };
        Ok(Some(predicate("is_superseded", &fields.collect::<Result<Vec<_>, _>>()?, test)))
    }

    async fn surveys(&self, members: &[MaskedDataset]) -> Result<Vec<Arc<Survey>>> {
        let surveys: Vec<_> = members.iter().map(|masked| self.cached_survey(masked)).collect();
        stream::iter(surveys).buffer_unordered(MAX_CONCURRENCY).try_collect().await
    }

    async fn cached_survey(&self, masked: &MaskedDataset) -> Result<Arc<Survey>> {
        let survey = Box::pin(self.survey(masked));
        if masked.mask.is_some() {
            return survey.await;
        }
        let version = (
            masked.dataset.uri().into(),
            masked.dataset.manifest().timestamp_nanos,
            self.owner_columns(),
        );
        SURVEYS.try_get_with(version, survey).await.map_err(Arc::unwrap_or_clone)
    }

    async fn survey(&self, masked: &MaskedDataset) -> Result<Arc<Survey>> {
        let names = self.with_owner(SUPERSEDES);
        let notable =
            is_retired().or(ident(EXPIRES_AT).is_not_null()).or(ident(SUPERSEDES).is_not_null());
        let notable = Filter::of(notable).bind(&self.layout.arrow_schema)?;
        let wanted = |name: &str| name == EXPIRES_AT || names.iter().any(|it| it == name);
        let (mut batches, mut survey) =
            (masked.pick(masked.dataset.scan(), Some(&notable), wanted).await?, Survey::default());
        while let Some(batch) = batches.try_next().await? {
            // Telling the retired from the other notable rows would take more columns than it saves.
            survey.has_retired = true;
            survey.has_expiry |=
                batch.column_by_name(EXPIRES_AT).is_some_and(|it| it.null_count() < it.len());
            let named = keys_in(&batch, &names)?.into_iter();
            survey.superseded.extend(named.filter(|key| key.first().is_some_and(Option::is_some)));
        }
        Ok(Arc::new(survey))
    }
}
