//! What commands put on the terminal: lines, tables, progress and questions.

use std::io::Write;
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

const WIDEST_CELL: usize = 60;

/// Prints a line. A reader that has gone away, as `head` does, is no reason to fail.
pub fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Text from users or from storage, with nothing left that a terminal would obey.
pub fn harmless(text: &str) -> String {
    let shown = |ch: char| if ch.is_control() { ch.escape_debug().to_string() } else { ch.into() };
    text.chars().map(shown).collect()
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header.iter().map(|name| harmless(name)));
    for row in rows {
        table.add_row(row.iter().map(|text| harmless(text)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// A value as a cell of a table, cut short if it is long.
pub fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => return String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    if text.chars().count() <= WIDEST_CELL {
        return text;
    }
    text.chars().take(WIDEST_CELL - 1).chain(['…']).collect()
}

/// A bar of `length` steps, or a spinner. It shows only if standard error is a terminal.
pub fn progress(what: &'static str, length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), "{prefix} {wide_bar} {percent}% {eta}"),
        None => (ProgressBar::new_spinner(), "{spinner} {prefix} {msg} {elapsed}"),
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style);
    }
    bar.enable_steady_tick(Duration::from_millis(120));
    bar.with_prefix(what).with_finish(indicatif::ProgressFinish::AndClear)
}

/// Whether the answer is yes. No answer is no.
pub fn confirm(question: &str) -> bool {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).is_ok()
        && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}
