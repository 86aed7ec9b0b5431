//! The short form of a spec: `tenant, bot_id AS agent, bucket(user_id, 64) AS user_bucket`.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use lance_core::datatypes::Schema;
use lance_namespace::models::PartitionTransform;

use super::spec::{Field, Spec};
use super::transform::Transform;
use crate::error::{Error, Result};

struct Item {
    column: String,
    transform: PartitionTransform,
    name: Option<String>,
}

pub(super) fn parse(id: u32, text: &str, schema: &Schema) -> Result<Spec> {
    let items = items(text).map_err(|cause| {
        Error::invalid(format!(
            "partition_by is not a list such as `tenant, bucket(user_id, 64) AS user_bucket`: {cause}"
        ))
    })?;
    let field = |item: Item| {
        let transform = Transform::from_json(&item.transform)?;
        let source =
            schema.fields.iter().find(|column| column.name == item.column).ok_or_else(|| {
                let names: Vec<_> = schema.fields.iter().map(|column| &column.name).collect();
                Error::invalid(format!(
                    "partition_by names {:?}, but the columns are {names:?}",
                    item.column
                ))
            })?;
        let name = item.name.unwrap_or_else(|| match transform {
            Transform::Identity => item.column,
            Transform::Bucket(_) => format!("{}_{}", item.column, item.transform.r#type),
        });
        Field::new(&name, source, transform)
    };
    Spec::new(id, items.into_iter().map(field).collect::<Result<_>>()?, schema)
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
    let mut column = parser.parse_identifier()?.value;
    let mut transform = PartitionTransform::new("identity".into());
    if parser.consume_token(&Token::LParen) {
        transform.r#type = column.to_ascii_lowercase();
        column = parser.parse_identifier()?.value;
        if parser.consume_token(&Token::Comma) {
            transform.num_buckets = Some(parser.parse_literal_uint()?.try_into().unwrap_or(0));
        }
        parser.expect_token(&Token::RParen)?;
    }
    let name = parser.parse_keyword(Keyword::AS).then(|| parser.parse_identifier()).transpose()?;
    Ok(Item { column, transform, name: name.map(|name| name.value) })
}
