//! Bounds the SQL functions, such as `repeat`, whose result can be far larger than their input.
//!
//! Without the bound, a few bytes of SQL could allocate gigabytes.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Function, FunctionArguments, Visit, Visitor};

use crate::error::{Error, Result};

const MAX_GROWTH: u64 = 1_000;
const SIZED_BY_SECOND_ARGUMENT: [&str; 7] =
    ["array_repeat", "array_resize", "list_repeat", "list_resize", "lpad", "repeat", "rpad"];
const SIZED_BY_EVERY_ARGUMENT: [&str; 2] = ["generate_series", "range"];

const SIZED_BY_REPLACEMENT: [&str; 2] = ["regexp_replace", "replace"];

/// Refuses a size argument that is not a small literal. The sizes of nested calls multiply.
pub fn refuse_growth(sql: &impl Visit) -> Result<()> {
    match sql.visit(&mut GrowthVisitor(Vec::new())) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(Error::invalid(format!(
            "the sizes given to repeat, lpad, replace and their like must be literals that multiply \
             to at most {MAX_GROWTH}"
        ))),
    }
}

/// The product of the growth factors at each level, from the root to the current expression.
struct GrowthVisitor(Vec<u64>);

impl Visitor for GrowthVisitor {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        let own = if let Expr::Function(call) = expr { growth_factor(call) } else { 1 };
        let growth = self.0.last().unwrap_or(&1).saturating_mul(own.max(1));
        self.0.push(growth);
        if growth > MAX_GROWTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0.pop();
        ControlFlow::Continue(())
    }
}

/// By how much a call can multiply the size of its input. An unknown size counts as huge.
fn growth_factor(call: &Function) -> u64 {
    let (Some(name), FunctionArguments::List(list)) =
        (call.name.0.first().and_then(|part| part.as_ident()), &call.args)
    else {
        return 1;
    };
    let name = name.value.to_ascii_lowercase();
    let mut sizes = list.args.iter().map(|size| size.to_string().parse().unwrap_or(u64::MAX));
    if SIZED_BY_SECOND_ARGUMENT.contains(&name.as_str()) {
        sizes.nth(1).unwrap_or(1)
    } else if SIZED_BY_EVERY_ARGUMENT.contains(&name.as_str()) {
        sizes.max().unwrap_or(1)
    } else if SIZED_BY_REPLACEMENT.contains(&name.as_str()) {
        let replacement = list.args.get(2).map(ToString::to_string).unwrap_or_default();
        let text = replacement.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
        let literal = text.filter(|text| !text.contains('\''));
        literal.map_or(MAX_GROWTH, |text| text.len() as u64)
    } else {
        1
    }
}
