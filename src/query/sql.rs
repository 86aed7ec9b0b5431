//! Runs a [`Select`] over the sources that it is given, within a memory limit.
//!
//! The planner sees only those sources and DataFusion's scalar, aggregate and window functions: no
//! catalog, file format, table function or variable. Nothing spills to disk.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{TableReference, exec_datafusion_err, plan_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::DataFusionError;
use datafusion::execution::SessionState;
use datafusion::execution::context::{SQLOptions, SessionConfig, SessionContext};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner};
use datafusion::logical_expr::{
    AggregateUDF, ColumnarValue, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, Volatility,
    WindowUDF, create_udf, lit,
};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::sql::planner::SqlToRel;
use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::provider::Source;
use crate::dataset::Rows;
use crate::error::{Error, Result};
use crate::sql::Select;

/// These functions allocate as much as an argument says, outside the memory limit. Bounding their
/// arguments as filters do is not enough, because one subquery can feed another.
const HIDDEN_FUNCTIONS: [&str; 7] =
    ["array_repeat", "array_resize", "generate_series", "lpad", "range", "repeat", "rpad"];

pub struct SqlPlan {
    state: SessionState,
    plan: Arc<dyn ExecutionPlan>,
}

impl SqlPlan {
    /// Plans the query, which computes for a while without yielding. Once `stop` is cancelled, a
    /// running plan soon fails.
    pub async fn new(
        select: &Select,
        sources: HashMap<TableReference, Source>,
        memory_bytes: usize,
        stop: CancellationToken,
    ) -> Result<Self> {
        let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_limit(memory_bytes, 1.0)
            .with_disk_manager_builder(no_disk);
        // One partition keeps a query on the thread that polls it.
        let mut config = SessionConfig::new().with_target_partitions(1);
        let parser = &mut config.options_mut().sql_parser;
        // Lance's names are case-sensitive, and it stores no string views.
        parser.enable_ident_normalization = false;
        parser.map_string_types_to_utf8view = false;
        let context = SessionContext::new_with_config_rt(config, runtime.build_arc()?);
        lance_datafusion::udf::register_functions(&context);
        let state = context.state();

        let logical = {
            let provider = RestrictedContext { state: &state, sources };
            let options = (&state.config_options().sql_parser).into();
            let planner = SqlToRel::new_with_options(&provider, options);
            planner.sql_statement_to_plan(select.statement.clone())
        };
        let logical = logical.map_err(blame_query)?;
        let read_only = SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false);
        read_only.verify_plan(&logical).map_err(blame_query)?;
        let plan = cancellable_plan(&state, &logical, stop).await;
        Ok(Self { plan: plan.map_err(blame_query)?, state })
    }

    pub fn schema(&self) -> SchemaRef {
        self.plan.schema()
    }

    pub fn run(self) -> Result<Rows> {
        let schema = self.schema();
        let batches = execute_stream(self.plan, self.state.task_ctx()).map_err(blame_query)?;
        let batches = batches.map_err(blame_query).boxed();
        Ok(Rows { schema, batches })
    }
}

/// Builds a physical plan that can be cancelled. A join can run for hours without yielding, so
/// every operator is made to yield now and then, and every join's filter checks `stop`.
async fn cancellable_plan(
    state: &SessionState,
    logical: &LogicalPlan,
    stop: CancellationToken,
) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
    let check = move |_: &[ColumnarValue]| {
        if stop.is_cancelled() {
            return Err(exec_datafusion_err!("it was stopped"));
        }
        Ok(ColumnarValue::Scalar(true.into()))
    };
    let input = vec![DataType::Boolean];
    let output = DataType::Boolean;
    let not_cancelled = create_udf("goes_on", input, output, Volatility::Volatile, Arc::new(check));
    let logical = state.optimize(logical)?.transform_up_with_subqueries(|mut node| {
        if let LogicalPlan::Join(join) = &mut node {
            let filter = join.filter.take();
            join.filter = filter.map(|filter| not_cancelled.call(vec![lit(true)]).and(filter));
        }
        Ok(Transformed::yes(node))
    })?;
    let planner = state.query_planner();
    let plan = planner.create_physical_plan(&logical.data, state).await?;
    let yielding = plan.transform_up(|node| {
        Ok(Transformed::yes(Arc::new(CooperativeExec::new(node)) as Arc<dyn ExecutionPlan>))
    });
    Ok(yielding?.data)
}

/// Reports every error as the query's fault, except one from reading a source.
fn blame_query(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(cause) if cause.is::<Error>() => error.into(),
        DataFusionError::ResourcesExhausted(_) => Error::invalid(
            "the query needs more memory than --max-job-memory allows; sort, group or join fewer rows",
        ),
        cause => Error::invalid(format!("the query failed: {}", cause.strip_backtrace())),
    }
}

/// The only tables and functions that a query can name.
struct RestrictedContext<'a> {
    state: &'a SessionState,
    sources: HashMap<TableReference, Source>,
}

impl ContextProvider for RestrictedContext<'_> {
    fn get_table_source(
        &self,
        name: TableReference,
    ) -> Result<Arc<dyn TableSource>, DataFusionError> {
        let source = self.sources.get(&name).cloned();
        let source = source.ok_or_else(|| plan_datafusion_err!("{name} is not a table"))?;
        Ok(provider_as_source(Arc::new(source)))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        self.state.expr_planners()
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        let function = self.state.scalar_functions().get(name)?;
        (!HIDDEN_FUNCTIONS.contains(&function.name())).then(|| function.clone())
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.state.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        let names = self.state.scalar_functions().keys();
        let offered = names.filter(|name| self.get_function_meta(name).is_some());
        offered.cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        let names = self.state.higher_order_functions().keys();
        names.cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.state.window_functions().keys().cloned().collect()
    }
}
