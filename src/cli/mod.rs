//! The command line: flags, environment and config file in, one command run.

mod keys;
mod logging;
mod serve;
mod settings;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::error::{Error, Result};
use crate::table::THREAD_STACK_BYTES;

/// A Lance REST Namespace server with partitioned namespaces and scoped credentials
#[derive(Parser)]
#[command(name = "pennon", version)]
enum Command {
    /// Serve a directory or bucket
    Serve(Box<serve::Serve>),
    /// Manage the API keys of a running server
    Keys(Box<keys::Keys>),
    /// Print the OpenAPI document
    Openapi,
}

/// Runs the command that the process's arguments name.
#[must_use]
pub fn run() -> ExitCode {
    match parse().and_then(execute) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn parse() -> Result<Command> {
    let matches = settings::layered(Command::command(), "serve")?.get_matches();
    Command::from_arg_matches(&matches).map_err(Error::invalid)
}

fn execute(command: Command) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(THREAD_STACK_BYTES)
        .build()
        .map_err(Error::internal)?;
    let outcome = match command {
        Command::Serve(serve) => runtime.block_on(serve.run()),
        Command::Keys(keys) => runtime.block_on(keys.run()),
        Command::Openapi => {
            crate::http::document().to_pretty_json().map_err(Error::internal).map(|text| say(&text))
        }
    };
    // Whatever still runs was never acknowledged, and is safe to cut off.
    runtime.shutdown_background();
    outcome
}

/// Prints a line. A reader that has gone away, as `head` does, is no reason to fail.
fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
