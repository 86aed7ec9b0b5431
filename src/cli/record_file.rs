//! Reads records, with their line numbers, from a file of JSON Lines or one JSON array.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::value::RawValue;

use crate::context::Record;

const BOM: &[u8] = b"\xef\xbb\xbf";
const NOT_UTF8: &str = "the text is not UTF-8; save the file in that encoding";

/// What is wrong with a file, and on which line.
pub type Problem = String;

pub struct FileRecord {
    pub record: Record,
    pub line: usize,
    /// The length of the record's JSON text.
    pub bytes: usize,
}

pub type Records = Box<dyn Iterator<Item = Result<FileRecord, Problem>>>;

/// Lines are read one at a time. An array is read whole.
pub fn open(path: &Path) -> Result<Records, Problem> {
    let open = || File::open(path).map(BufReader::new).map_err(|cause| cause.to_string());
    let is_padding = |byte: &u8| byte.is_ascii_whitespace() || BOM.contains(byte);
    if open()?.bytes().map_while(Result::ok).find(|byte| !is_padding(byte)) == Some(b'[') {
        let text = std::io::read_to_string(open()?).map_err(|_| NOT_UTF8)?;
        return array(text.trim_start_matches('\u{feff}'));
    }
    let lines = open()?.split(b'\n').zip(1..).filter_map(|(bytes, line)| {
        let text = bytes.map_err(|cause| cause.to_string()).and_then(|bytes| {
            let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
            text.ok_or_else(|| format!("line {line}: {NOT_UTF8}"))
        });
        // Concatenated files can have a byte order mark on later lines too.
        match text.as_deref().map(|text| text.trim_start_matches('\u{feff}').trim()) {
            Ok("") => None,
            Ok(text) => Some(parse(text, line)),
            Err(problem) => Some(Err(problem.clone())),
        }
    });
    Ok(Box::new(lines))
}

fn array(text: &str) -> Result<Records, Problem> {
    let items: Vec<&RawValue> =
        serde_json::from_str(text).map_err(|cause| syntax_error(&cause, 1))?;
    let mut line = 1;
    let mut counted = 0;
    let mut records = Vec::new();
    for item in items {
        let start = item.get().as_ptr().addr() - text.as_ptr().addr();
        line += text.get(counted..start).unwrap_or_default().matches('\n').count();
        counted = start;
        records.push(parse(item.get(), line));
    }
    Ok(Box::new(records.into_iter()))
}

fn parse(text: &str, line: usize) -> Result<FileRecord, Problem> {
    let record = serde_json::from_str(text).map_err(|cause| syntax_error(&cause, line))?;
    Ok(FileRecord { record, line, bytes: text.len() })
}

fn syntax_error(cause: &serde_json::Error, first_line: usize) -> Problem {
    let line = first_line + cause.line().saturating_sub(1);
    let message = cause.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    format!("line {line}: {message}; give one JSON object on each line, or one array of objects")
}
