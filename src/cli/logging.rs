//! The server's log, on standard error.

use std::io::IsTerminal;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use crate::error::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// Level of Pennon's log; `debug` has a line for each request. `TARGET=LEVEL,…` reaches libraries
    #[arg(long, value_name = "FILTER", default_value = "info")]
    log: Targets,
    /// Format of the log
    #[arg(long, value_enum, default_value_t = Format::Text)]
    log_format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    pub fn start(&self) -> Result<()> {
        let own = self.log.default_level().unwrap_or(LevelFilter::INFO);
        let filter = Targets::new()
            .with_default(own.min(LevelFilter::ERROR))
            .with_target("pennon", own)
            .with_targets(self.log.clone())
            // It logs whole requests, signatures included.
            .with_target("s3s", LevelFilter::OFF);
        let output = fmt::layer().with_writer(std::io::stderr);
        let output = match self.log_format {
            Format::Text => output.with_ansi(std::io::stderr().is_terminal()).boxed(),
            Format::Json => output.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(output).with(filter).try_init().map_err(Error::internal)
    }
}
