//! Reading the fields of QueryTable, which ExplainTableQueryPlan and AnalyzeTableQueryPlan share.

use lance::dataset::scanner::ColumnOrdering;
use lance_index::scalar::FullTextSearchQuery;
use lance_index::scalar::inverted::query::{
    BooleanQuery, BoostQuery, FtsQuery, MatchQuery, MultiMatchQuery, Operator, PhraseQuery,
};
use lance_index::vector::ApproxMode;
use lance_namespace::models::{
    self, QueryTableRequest, QueryTableRequestColumns, QueryTableRequestFullTextQuery,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::dialect::Dialect;
use super::extract::{Caller, Fields, choice, read_as};
use crate::dataset::{Revision, distance_type};
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::query::{Nearest, Projection, Query};
use crate::sql::Filter;

/// What LanceDB sends beyond the spec, and the tag of a snapshot.
#[derive(Deserialize)]
struct Extras {
    order_by: Option<Vec<Order>>,
    search_effort: Option<f64>,
    approx_mode: Option<String>,
    tag: Option<String>,
}

#[derive(Deserialize)]
struct Order {
    column_name: String,
    ascending: bool,
    nulls_first: bool,
}

pub fn read_query(caller: &Caller, mut fields: Fields) -> Result<(Revision, Query)> {
    let tree = caller.dialect.query(&mut fields)?;
    fields.entry("vector").or_insert(json!({}));
    let extras = ["order_by", "search_effort", "approx_mode", "tag"]
        .into_iter()
        .filter_map(|name| fields.remove_entry(name));
    let extras: Extras = read_as("the query", Value::Object(extras.collect()))?;
    let asked: QueryTableRequest = read_as("the query", Value::Object(fields))?;
    let limits = &caller.app.limits;

    let k: u64 = natural("k", Some(asked.k))?.unwrap_or_default();
    let query = Query {
        nearest: nearest(&asked, &extras)?,
        projection: asked
            .columns
            .map_or(Ok(Projection::All), |columns| projection(*columns, limits))?,
        filter: Filter::parse(asked.filter.as_deref(), limits)?,
        prefilter: asked.prefilter == Some(true),
        text: asked
            .full_text_query
            .map(|query| text(*query))
            .transpose()?
            .or(tree.map(FullTextSearchQuery::new_query)),
        order: extras.order_by.into_iter().flatten().map(Order::into_lance).collect(),
        // The spec requires `k`, so its clients write 0 when they have none.
        limit: Some(k).filter(|k| *k > 0 || caller.dialect == Dialect::Remote),
        offset: natural("offset", asked.offset)?.unwrap_or_default(),
        fast_search: asked.fast_search == Some(true),
        with_row_id: asked.with_row_id == Some(true),
    };
    if query.nearest.is_some() && query.text.is_some() {
        return Err(Error::invalid(
            "give vector or full_text_query, not both; for a hybrid search send two queries",
        ));
    }
    Ok((Revision::new(asked.branch.as_deref(), asked.version, extras.tag.as_deref())?, query))
}

impl Order {
    fn into_lance(self) -> ColumnOrdering {
        ColumnOrdering {
            ascending: self.ascending,
            nulls_first: self.nulls_first,
            column_name: self.column_name,
        }
    }
}

fn natural<T: TryFrom<i32>>(name: &str, given: Option<i32>) -> Result<Option<T>> {
    given
        .map(T::try_from)
        .transpose()
        .map_err(|_| Error::invalid(format!("{name} must not be negative")))
}

/// A tuning value, for which 0 means the default.
fn tuning<T: TryFrom<i32>>(name: &str, given: Option<i32>) -> Result<Option<T>> {
    natural(name, given.filter(|value| *value != 0))
}

fn projection(columns: QueryTableRequestColumns, limits: &Limits) -> Result<Projection> {
    match (columns.column_names, columns.column_aliases.filter(|aliases| !aliases.is_empty())) {
        (Some(names), Some(_)) if !names.is_empty() => {
            Err(Error::invalid("give column_names or column_aliases, not both"))
        }
        (_, Some(aliases)) => {
            let aliases = std::collections::BTreeMap::from_iter(aliases).into_iter();
            let parsed = aliases
                .map(|(name, sql)| Ok((name, Filter::require("column_aliases", &sql, limits)?)));
            parsed.collect::<Result<_>>().map(Projection::Aliases)
        }
        (Some(names), None) if !names.is_empty() => Ok(Projection::Columns(names)),
        _ => Ok(Projection::All),
    }
}

/// `None` without a vector. Clients send their tuning defaults with every scan, where they are moot.
fn nearest(asked: &QueryTableRequest, extras: &Extras) -> Result<Option<Nearest>> {
    let single = asked.vector.single_vector.clone().filter(|vector| !vector.is_empty());
    let vectors =
        match (single, asked.vector.multi_vector.clone().filter(|vectors| !vectors.is_empty())) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => {
                return Err(Error::invalid("give single_vector or multi_vector, not both"));
            }
            (Some(vector), None) => vec![vector],
            (None, Some(vectors)) => vectors,
        };
    if !vectors.iter().flatten().all(|value| value.is_finite()) {
        return Err(Error::invalid("vector holds a number that is too large for 32 bits"));
    }
    let nprobes = tuning("nprobes", asked.nprobes)?;
    let minimum_nprobes = tuning("minimum_nprobes", asked.minimum_nprobes)?.or(nprobes);
    let maximum_nprobes = if asked.maximum_nprobes.is_some() {
        tuning("maximum_nprobes", asked.maximum_nprobes)?
    } else {
        nprobes
    };
    if maximum_nprobes.is_some_and(|most| minimum_nprobes > Some(most)) {
        return Err(Error::invalid("minimum_nprobes must not exceed maximum_nprobes"));
    }
    let modes = [
        ("normal", ApproxMode::Normal),
        ("fast", ApproxMode::Fast),
        ("accurate", ApproxMode::Accurate),
    ];
    Ok(Some(Nearest {
        column: asked.vector_column.clone(),
        vectors,
        distance_type: asked.distance_type.as_deref().map(distance_type).transpose()?,
        bounds: (asked.lower_bound, asked.upper_bound),
        minimum_nprobes,
        maximum_nprobes,
        ef: tuning("ef", asked.ef)?,
        refine_factor: tuning("refine_factor", asked.refine_factor)?,
        search_effort: extras.search_effort,
        approx_mode: extras
            .approx_mode
            .as_deref()
            .map(|mode| choice("approx_mode", Some(mode), &modes))
            .transpose()?,
        bypass_index: asked.bypass_vector_index == Some(true),
    }))
}

fn text(query: QueryTableRequestFullTextQuery) -> Result<FullTextSearchQuery> {
    match (query.string_query, query.structured_query) {
        (Some(plain), None) => {
            let query = FullTextSearchQuery::new(plain.query);
            match plain.columns.filter(|columns| !columns.is_empty()) {
                Some(columns) => query.with_columns(&columns).map_err(Error::blame_request),
                None => Ok(query),
            }
        }
        (None, Some(tree)) => structured(*tree.query).map(FullTextSearchQuery::new_query),
        _ => Err(Error::invalid(
            "full_text_query takes exactly one of string_query and structured_query",
        )),
    }
}

/// The recursion is as deep as the JSON, which its parser bounds.
fn structured(query: models::FtsQuery) -> Result<FtsQuery> {
    let all = |queries: Vec<models::FtsQuery>| {
        queries.into_iter().map(structured).collect::<Result<Vec<_>>>()
    };
    Ok(match (query.r#match, query.phrase, query.boost, query.multi_match, query.boolean) {
        (Some(terms), None, None, None, None) => FtsQuery::Match(matching(*terms)?),
        (None, Some(phrase), None, None, None) => {
            let slop = natural("slop", phrase.slop)?.unwrap_or_default();
            FtsQuery::Phrase(
                PhraseQuery::new(phrase.terms).with_column(phrase.column).with_slop(slop),
            )
        }
        (None, None, Some(boost), None, None) => FtsQuery::Boost(BoostQuery::new(
            structured(*boost.positive)?,
            structured(*boost.negative)?,
            boost.negative_boost,
        )),
        (None, None, None, Some(many), None) if !many.match_queries.is_empty() => {
            let match_queries =
                many.match_queries.into_iter().map(matching).collect::<Result<_>>()?;
            FtsQuery::MultiMatch(MultiMatchQuery { match_queries })
        }
        (None, None, None, None, Some(clauses)) => FtsQuery::Boolean(BooleanQuery {
            should: all(clauses.should)?,
            must: all(clauses.must)?,
            must_not: all(clauses.must_not)?,
        }),
        _ => {
            return Err(Error::invalid(
                "each structured query takes exactly one of match, phrase, boost, boolean and a multi_match with queries",
            ));
        }
    })
}

fn matching(asked: models::MatchQuery) -> Result<MatchQuery> {
    let defaults = MatchQuery::new(asked.terms);
    Ok(MatchQuery {
        column: asked.column,
        boost: asked.boost.unwrap_or(defaults.boost),
        fuzziness: natural("fuzziness", asked.fuzziness)?.or(defaults.fuzziness),
        max_expansions: natural("max_expansions", asked.max_expansions)?
            .unwrap_or(defaults.max_expansions),
        operator: choice(
            "operator",
            asked.operator.as_deref(),
            &[("Or", Operator::Or), ("And", Operator::And)],
        )?,
        prefix_length: natural("prefix_length", asked.prefix_length)?.unwrap_or_default(),
        ..defaults
    })
}
