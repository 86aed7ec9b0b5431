//! Sets up the server's log, on standard error, and its OpenTelemetry traces.

use std::io::IsTerminal;
use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use tracing_subscriber::filter::{DynFilterFn, FilterExt, LevelFilter, Targets, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};
use url::Url;

use crate::error::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// Log level; `debug` logs each request, and `TARGET=LEVEL,…` sets the levels of libraries
    #[arg(long, value_name = "FILTER", default_value = "info")]
    log: Targets,
    /// Format of the log
    #[arg(long, value_enum, default_value_t = Format::Text)]
    log_format: Format,
    /// A request that takes this long is logged, with its calls to storage; 0s logs none
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = humantime::parse_duration)]
    pub slow_request: Duration,
    /// OTLP/HTTP endpoint for traces, such as http://127.0.0.1:4318/v1/traces
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<Url>,
    /// One request in this many is traced
    #[arg(long, value_name = "NUMBER", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    otlp_one_in: u32,
}

pub struct Traces(Option<SdkTracerProvider>);

impl Traces {
    /// Sends the spans that are still waiting.
    pub async fn flush(self) {
        if let Some(provider) = self.0 {
            let _ = tokio::task::spawn_blocking(move || provider.shutdown()).await;
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    pub fn start(&self) -> Result<Traces> {
        let own = self.log.default_level().unwrap_or(LevelFilter::INFO);
        let filter = Targets::new()
            .with_default(own.min(LevelFilter::ERROR))
            .with_target("pennon", own)
            .with_targets(self.log.clone())
            // s3s logs whole requests, signatures included.
            .with_target("s3s", LevelFilter::OFF);
        // Lance asks whether a level is enabled, and then logs nothing. A layer's filter would keep
        // its "no" for the thread's next event, unless it is asked about each event anew.
        let anew = DynFilterFn::new(|_, _| true).with_max_level_hint(LevelFilter::TRACE);
        let filter = FilterExt::and(filter, anew);
        let output = fmt::layer().with_writer(std::io::stderr);
        let output = match self.log_format {
            Format::Text => output.with_ansi(std::io::stderr().is_terminal()).boxed(),
            Format::Json => output.json().flatten_event(true).boxed(),
        };
        let provider = self.otlp_endpoint.as_ref().map(|url| self.provider(url)).transpose()?;
        let traces = provider.as_ref().map(|provider| {
            // Export only Pennon's own spans, because events and Lance's spans can name tenants.
            let is_own = filter_fn(|it| it.is_span() && it.target().starts_with("pennon"));
            tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("pennon"))
                .with_filter(is_own)
        });
        let subscriber =
            tracing_subscriber::registry().with(output.with_filter(filter)).with(traces);
        subscriber.try_init().map_err(Error::internal).map(|()| Traces(provider))
    }

    fn provider(&self, url: &Url) -> Result<SdkTracerProvider> {
        let exporter = SpanExporter::builder().with_http().with_endpoint(url.as_str()).build();
        Ok(SdkTracerProvider::builder()
            .with_batch_exporter(
                exporter.map_err(|cause| Error::invalid(format!("--otlp-endpoint: {cause}")))?,
            )
            .with_sampler(Sampler::TraceIdRatioBased(1.0 / f64::from(self.otlp_one_in)))
            .with_resource(Resource::builder().with_service_name("pennon").build())
            .build())
    }
}
