//! Parses `partition_by`, the short form of a spec: `tenant, bot_id AS agent, bucket(user_id, 64)
//! AS user_bucket`.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Expr, FunctionArg, FunctionArgExpr, FunctionArguments,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use lance_core::datatypes::Schema;
use lance_namespace::models::PartitionTransform;

use super::key::{Key, Source};
use super::spec::{Field, Spec, expression};
use super::transform::{NAMES, Transform};
use crate::error::{Error, Result};
use crate::limits::{Limits, within};
use crate::sql::Filter;

/// Bounds the depth of the parsed tree, since dropping a very deep one overflows the stack.
const MAX_TEXT_BYTES: usize = 4096;

pub struct PartitionBy(Vec<Item>);

struct Item {
    columns: Vec<String>,
    computation: Computation,
    name: Option<String>,
}

enum Computation {
    Transform(PartitionTransform),
    /// SQL over `col0`, `col1` and so on, which stand for the item's columns.
    Expression(String),
}

impl PartitionBy {
    pub fn parse(text: &str, limits: &Limits) -> Result<Self> {
        within("bytes in partition_by", text.len(), MAX_TEXT_BYTES, "Pennon")?;
        let items = items(text).map_err(|cause| {
            Error::invalid(format!(
                "partition_by is not a list such as `tenant, bucket(user_id, 64) AS user_bucket`: {cause}"
            ))
        })?;
        for item in &items {
            if let Computation::Expression(text) = &item.computation {
                Filter::require("partition_by", text, limits)?;
            }
        }
        Ok(Self(items))
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|item| &item.columns).map(String::as_str)
    }

    /// Binds the items to a schema. An unnamed item reuses the name of an equivalent field in
    /// `known`, the fields of earlier specs.
    pub(super) fn bind(&self, id: u32, schema: &Schema, known: &[&Field]) -> Result<Spec> {
        let source = |name: &String| {
            let column = schema.fields.iter().find(|column| column.name == *name);
            column.map(Source::of).ok_or_else(|| {
                let names: Vec<_> = schema.fields.iter().map(|column| &column.name).collect();
                Error::invalid(format!(
                    "partition_by names {name:?}, but the columns are {names:?}"
                ))
            })
        };
        let field = |item: &Item| {
            let sources = item.columns.iter().map(source).collect::<Result<Vec<_>>>()?;
            let transform = match &item.computation {
                Computation::Transform(transform) => Transform::from_json(transform)?,
                Computation::Expression(text) => expression(text, &sources)?,
            };
            let key = Key::new(sources, transform)?;
            let earlier = known.iter().find(|field| field.key.is_equivalent(&key));
            let name = match (&item.name, earlier, &key.transform) {
                (Some(name), ..) | (None, Some(Field { name, .. }), _) => name.clone(),
                (.., Transform::Identity) => item.columns.concat(),
                (.., Transform::Expression(_)) => {
                    return Err(Error::invalid(format!(
                        "an item of partition_by that is not one of {} needs a name; add `AS name`",
                        NAMES.join(", ")
                    )));
                }
                (.., transform) => format!("{}_{}", item.columns.join("_"), transform.name()),
            };
            Field::new(&name, key)
        };
        Spec::new(id, self.0.iter().map(field).collect::<Result<_>>()?, schema)
    }
}

fn items(text: &str) -> Result<Vec<Item>, ParserError> {
    let mut parser = Parser::new(&GenericDialect).try_with_sql(text)?;
    let mut items = vec![item(&mut parser)?];
    while parser.consume_token(&Token::Comma) {
        items.push(item(&mut parser)?);
    }
    parser.expect_token(&Token::EOF)?;
    Ok(items)
}

fn item(parser: &mut Parser) -> Result<Item, ParserError> {
    let expr = parser.parse_expr()?;
    let name = parser.parse_keyword(Keyword::AS).then(|| parser.parse_identifier()).transpose()?;
    let (columns, computation) = match as_transform(&expr) {
        Some((columns, transform)) => (columns, Computation::Transform(transform)),
        None => as_expression(expr),
    };
    Ok(Item { columns, computation, name: name.map(|name| name.value) })
}

fn column_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(name.value.clone()),
        // SQL reads a few names, such as `user`, as calls without brackets.
        Expr::Function(call) if call.args == FunctionArguments::None => Some(call.name.to_string()),
        _ => None,
    }
}

fn as_transform(expr: &Expr) -> Option<(Vec<String>, PartitionTransform)> {
    if let Some(column) = column_name(expr) {
        return Some((vec![column], PartitionTransform::new("identity".into())));
    }
    let Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }) = expr
    else {
        return None;
    };
    let name = Some(name.to_string().to_ascii_lowercase()).filter(|it| NAMES.contains(&&**it))?;
    let mut columns = Vec::new();
    let mut number = None;
    for argument in &list.args {
        match (argument, number) {
            (FunctionArg::Unnamed(FunctionArgExpr::Expr(given)), None) => {
                match column_name(given) {
                    Some(column) => columns.push(column),
                    None => number = Some(given.to_string().parse().unwrap_or(0)),
                }
            }
            _ => return None,
        }
    }
    let mut transform = PartitionTransform::new(name);
    match transform.r#type.as_str() {
        "truncate" => transform.width = number,
        _ => transform.num_buckets = number,
    }
    Some((columns, transform))
}

fn as_expression(mut expr: Expr) -> (Vec<String>, Computation) {
    let mut columns: Vec<String> = Vec::new();
    let _ = ast::visit_expressions_mut(&mut expr, |part| {
        if let Some(column) = column_name(part) {
            let position = columns.iter().position(|known| *known == column).unwrap_or_else(|| {
                columns.push(column);
                columns.len() - 1
            });
            *part = Expr::Identifier(format!("col{position}").as_str().into());
        }
        ControlFlow::<()>::Continue(())
    });
    (columns, Computation::Expression(expr.to_string()))
}
