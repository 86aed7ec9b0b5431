//! Partition expressions: DataFusion SQL over `col0`, `col1` and so on.
//!
//! An expression must be deterministic, so that a row always goes to the same partition.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, exec_datafusion_err, plan_err};
use datafusion::error::DataFusionError;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_plan::PhysicalExpr;
use datafusion::prelude::{SessionConfig, SessionContext};

use super::hash;
use crate::error::{Error, Result};

static FUNCTIONS: LazyLock<SessionState> = LazyLock::new(|| {
    let mut config = SessionConfig::new();
    config.options_mut().sql_parser.map_string_types_to_utf8view = false;
    let context = SessionContext::new_with_config(config);
    let hash = Murmur3(Signature::variadic_any(Volatility::Immutable));
    context.register_udf(ScalarUDF::new_from_impl(hash).with_aliases(["murmur3_multi"]));
    context.state()
});

#[derive(Debug)]
pub struct PartitionExpr {
    pub text: String,
    pub result_type: DataType,
    inputs: SchemaRef,
    compiled: Arc<dyn PhysicalExpr>,
}

impl PartialEq for PartitionExpr {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for PartitionExpr {}

impl PartitionExpr {
    pub(super) fn new(text: &str, inputs: &[&DataType]) -> Result<Self> {
        let field = |(at, input)| Field::new(format!("col{at}"), widest(input), true);
        let fields: Vec<_> = inputs.iter().copied().enumerate().map(field).collect();
        let inputs = Arc::new(Schema::new(fields));
        let compile = || {
            let schema = DFSchema::try_from(inputs.clone())?;
            let parsed = FUNCTIONS.create_logical_expr(text, &schema)?;
            if parsed.exists(|part| Ok(is_volatile(part)))? {
                return plan_err!("it is volatile, and a row must always get the same partition");
            }
            let compiled = FUNCTIONS.create_physical_expr(parsed, &schema)?;
            Ok((compiled.data_type(&inputs)?, compiled))
        };
        let (result_type, compiled) = compile().map_err(|cause: DataFusionError| {
            Error::invalid(format!("cannot partition by {text:?}: {}", cause.strip_backtrace()))
        })?;
        let result_type = match result_type {
            DataType::Utf8View => DataType::Utf8,
            DataType::BinaryView => DataType::Binary,
            other => other,
        };
        Ok(Self { text: text.into(), result_type, inputs, compiled })
    }

    pub(super) fn evaluate(&self, columns: &[ArrayRef]) -> Result<ArrayRef> {
        let widened = columns.iter().zip(self.inputs.fields());
        let widened = widened.map(|(column, input)| cast(column, input.data_type()));
        let rows = RecordBatch::try_new(self.inputs.clone(), widened.collect::<Result<_, _>>()?)?;
        let values = self.compiled.evaluate(&rows);
        values.and_then(|values| values.into_array(rows.num_rows())).map_err(|cause| {
            Error::invalid(format!(
                "the partition expression {:?} fails on a row: {}",
                self.text,
                cause.strip_backtrace()
            ))
        })
    }
}

/// The type as which an expression sees a column: 64-bit numbers, and times in UTC. Widening the
/// column later then changes no result.
fn widest(input: &DataType) -> DataType {
    match input {
        DataType::UInt64 => DataType::UInt64,
        DataType::Timestamp(unit, Some(_)) => DataType::Timestamp(*unit, Some("+00:00".into())),
        _ if input.is_integer() => DataType::Int64,
        _ if input.is_floating() => DataType::Float64,
        _ => input.clone(),
    }
}

/// Whether an expression calls a function such as `random` or `now`.
fn is_volatile(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Murmur3(Signature);

impl ScalarUDFImpl for Murmur3 {
    fn name(&self) -> &'static str {
        "murmur3"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, inputs: &[DataType]) -> Result<DataType, DataFusionError> {
        match inputs.iter().find(|input| !hash::supports(input)) {
            Some(input) => plan_err!("murmur3 does not take {input}"),
            None => Ok(DataType::Int32),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let columns = call.args.iter().map(|values| values.to_array(call.number_rows));
        let hashes = hash::murmur3(&columns.collect::<Result<Vec<_>, _>>()?);
        Ok(ColumnarValue::Array(Arc::new(hashes.map_err(|cause| exec_datafusion_err!("{cause}"))?)))
    }
}
