//! Partition pruning: skips the partitions that cannot hold a row matching a filter.
//!
//! It is conservative: a predicate that it does not understand skips nothing.

use std::cmp::Ordering;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Between, BinaryExpr, Expr, Operator};
use datafusion::scalar::ScalarValue;
use lance_datafusion::planner::Planner;

use super::layout::Layout;
use super::spec::{Field, Spec};
use super::transform::{Transform, value_type};
use super::tree::Partition;

/// Compared as a tuple in this order, these sort as the timestamps do. `month` alone does not,
/// since it restarts every year.
const CALENDAR: [Transform; 4] =
    [Transform::Year, Transform::Month, Transform::Day, Transform::Hour];

/// For each field of `spec`, the value that the filter forces it to have, if any.
fn fixed_values(spec: &Spec, filter: &Expr) -> Vec<Option<ScalarValue>> {
    let cells: Vec<_> = split_conjunction(filter).into_iter().filter_map(equality).collect();
    let cell =
        |name: &str| cells.iter().find(|(column, _)| *column == name).map(|(_, value)| value);
    spec.fields.iter().map(|field| value_where(field, cell)).collect()
}

/// The only values that a field can have in a row that passes the filter, if they are known.
pub(super) fn possible_values(field: &Field, filter: &Expr) -> Option<Vec<ScalarValue>> {
    let terms = split_conjunction(filter);
    let cells: Vec<_> = terms.iter().copied().filter_map(equality).collect();
    let cell =
        |name: &str| cells.iter().find(|(column, _)| *column == name).map(|(_, value)| value);
    if let Some(value) = value_where(field, cell) {
        return Some(vec![value]);
    }
    let listed = |term: &Expr| {
        let cases: Option<Vec<_>> = match term {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                [left, right].into_iter().map(|case| possible_values(field, case)).collect()
            }
            Expr::InList(InList { expr, list, negated: false }) => {
                let case = |value: &Expr| Expr::eq(*expr.clone(), value.clone());
                list.iter().map(|value| possible_values(field, &case(value))).collect()
            }
            _ => None,
        };
        Some(cases?.concat())
    };
    terms.into_iter().filter_map(listed).min_by_key(Vec::len)
}

/// Drops the partitions of `spec` in which no row can pass the filter.
pub(super) fn retain(layout: &Layout, spec: &Spec, partitions: &mut Vec<Partition>, filter: &Expr) {
    let mut verdicts = Candidates { layout, spec, partitions }.may_pass(filter).into_iter();
    partitions.retain(|_| verdicts.next().unwrap_or(true));
}

/// The partitions under test. Each method gives one boolean for each: false if it can be skipped.
struct Candidates<'a> {
    layout: &'a Layout,
    spec: &'a Spec,
    partitions: &'a [Partition<'a>],
}

impl Candidates<'_> {
    fn each(&self, test: impl Fn(&[ScalarValue]) -> bool) -> Vec<bool> {
        self.partitions.iter().map(|partition| test(&partition.values)).collect()
    }

    fn may_pass(&self, filter: &Expr) -> Vec<bool> {
        let by_structure = match filter {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
                both(both(self.may_pass(left), self.may_pass(right)), self.equal_to(filter))
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                either(self.may_pass(left), self.may_pass(right))
            }
            Expr::InList(InList { expr, list, negated: false }) => {
                let cases =
                    list.iter().map(|value| self.equal_to(&Expr::eq(*expr.clone(), value.clone())));
                cases.fold(self.each(|_| false), either)
            }
            Expr::Between(Between { expr, negated: false, low, high }) => both(
                self.in_range(&expr.clone().gt_eq(*low.clone())),
                self.in_range(&expr.clone().lt_eq(*high.clone())),
            ),
            _ => both(self.equal_to(filter), self.in_range(filter)),
        };
        match self.evaluate_exactly(filter) {
            Some(exact) => both(by_structure, exact),
            None => by_structure,
        }
    }

    fn equal_to(&self, filter: &Expr) -> Vec<bool> {
        let fixed = fixed_values(self.spec, filter);
        let agrees = |(fixed, value): (&Option<ScalarValue>, &ScalarValue)| {
            fixed.as_ref().is_none_or(|it| it == value)
        };
        self.each(|values| fixed.iter().zip(values).all(agrees))
    }

    fn in_range(&self, filter: &Expr) -> Vec<bool> {
        let bounded = comparison(filter).and_then(|(column, op, bound)| match op {
            Operator::Lt | Operator::LtEq => Some((column, Ordering::Greater, bound)),
            Operator::Gt | Operator::GtEq => Some((column, Ordering::Less, bound)),
            _ => None,
        });
        let Some((column, ruled_out, bound)) = bounded else {
            return self.each(|_| true);
        };
        let level = |is_wanted: &dyn Fn(&Field) -> bool| {
            let fields = self.spec.fields.iter().enumerate();
            let mut own = fields.filter(|(_, field)| field.key.columns().eq([column]));
            let (level, field) = own.find(|(_, field)| is_wanted(field))?;
            Some((level, value_where(field, |_| Some(&bound))?))
        };
        let calendar = CALENDAR.iter().map_while(|unit| level(&|it| it.key.transform == *unit));
        let truncated = level(&|field| matches!(field.key.transform, Transform::Truncate(_)));
        let chains = [calendar.collect::<Vec<_>>(), Vec::from_iter(truncated)];
        self.each(|values| {
            chains.iter().all(|chain| {
                let own = chain.iter().filter_map(|(level, _)| values.get(*level));
                own.partial_cmp(chain.iter().map(|(_, bound)| bound)) != Some(ruled_out)
            })
        })
    }

    /// Evaluates a predicate on the partition values, if it reads only identity-partitioned
    /// columns.
    fn evaluate_exactly(&self, test: &Expr) -> Option<Vec<bool>> {
        let column = |name: &str| {
            let level =
                self.spec.fields.iter().position(|it| it.key.identity_column() == Some(name))?;
            let values = self.partitions.iter().filter_map(|it| it.values.get(level).cloned());
            let field = self.layout.arrow_schema.field_with_name(name).ok()?;
            let values = cast(&ScalarValue::iter_to_array(values).ok()?, field.data_type()).ok()?;
            Some((name.to_owned(), values))
        };
        let columns = test.column_refs().into_iter().map(|it| column(&it.name));
        let rows = RecordBatch::try_from_iter(columns.collect::<Option<Vec<_>>>()?).ok()?;
        let compiled = Planner::new(rows.schema()).create_physical_expr(test).ok();
        let verdicts = compiled.filter(|_| !test.is_volatile())?.evaluate(&rows).ok()?;
        let verdicts = verdicts.into_array(rows.num_rows()).ok()?;
        Some(verdicts.as_boolean_opt()?.iter().map(|verdict| verdict == Some(true)).collect())
    }
}

/// Computes a field from a filter's literals. A literal must have exactly its column's type, since
/// a cast could round it. Floats are left out, since equal ones such as 0.0 and -0.0 can lie in
/// different partitions.
fn value_where<'a>(
    field: &Field,
    cell: impl Fn(&str) -> Option<&'a ScalarValue>,
) -> Option<ScalarValue> {
    field.key.value_where(|name| {
        let source = field.key.sources.iter().find(|it| it.name.as_deref() == Some(name))?;
        let is_exact = |value: &&ScalarValue| *value_type(&value.data_type()) == source.data_type;
        let cell = cell(name).filter(|value| value.is_null() || is_exact(value));
        cell.filter(|_| !source.data_type.is_floating())
    })
}

fn comparison(expr: &Expr) -> Option<(&str, Operator, ScalarValue)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = expr else {
        return None;
    };
    let (column, op, value) = match (&**left, &**right) {
        (Expr::Column(column), Expr::Literal(value, _)) => (column, *op, value),
        (Expr::Literal(value, _), Expr::Column(column)) => (column, op.swap()?, value),
        _ => return None,
    };
    (!value.is_null()).then(|| (column.name.as_str(), op, value.clone()))
}

fn equality(expr: &Expr) -> Option<(&str, ScalarValue)> {
    if let Expr::IsNull(operand) = expr {
        return Some((&operand.try_as_col()?.name, ScalarValue::Null));
    }
    comparison(expr).and_then(|(column, op, value)| (op == Operator::Eq).then_some((column, value)))
}

fn both(a: Vec<bool>, b: Vec<bool>) -> Vec<bool> {
    a.into_iter().zip(b).map(|(a, b)| a && b).collect()
}

fn either(a: Vec<bool>, b: Vec<bool>) -> Vec<bool> {
    a.into_iter().zip(b).map(|(a, b)| a || b).collect()
}
