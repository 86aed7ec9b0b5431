//! Reading records from a file of JSON Lines, or from one JSON array.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::value::RawValue;

use crate::context::Record;

const BOM: &[u8] = b"\xef\xbb\xbf";
const NOT_UTF8: &str = "the text is not UTF-8; save the file in that encoding";

/// What is wrong with a file, and on which line.
pub type Fault = String;

pub struct Found {
    pub record: Record,
    pub line: usize,
    /// The size of its text.
    pub bytes: usize,
}

pub type Records = Box<dyn Iterator<Item = Result<Found, Fault>>>;

/// Lines are read one at a time. An array is read whole.
pub fn open(path: &Path) -> Result<Records, Fault> {
    let open = || File::open(path).map(BufReader::new).map_err(|cause| cause.to_string());
    let is_lead = |byte: &u8| byte.is_ascii_whitespace() || BOM.contains(byte);
    if open()?.bytes().map_while(Result::ok).find(|byte| !is_lead(byte)) == Some(b'[') {
        let text = std::io::read_to_string(open()?).map_err(|_| NOT_UTF8)?;
        return array(text.trim_start_matches('\u{feff}'));
    }
    let lines = open()?.split(b'\n').zip(1..).filter_map(|(bytes, line)| {
        let text = bytes.map_err(|cause| cause.to_string()).and_then(|bytes| {
            let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
            text.ok_or_else(|| format!("line {line}: {NOT_UTF8}"))
        });
        // Files that were joined have a byte order mark on later lines too.
        match text.as_deref().map(|text| text.trim_start_matches('\u{feff}').trim()) {
            Ok("") => None,
            Ok(text) => Some(parse(text, line)),
            Err(fault) => Some(Err(fault.clone())),
        }
    });
    Ok(Box::new(lines))
}

fn array(text: &str) -> Result<Records, Fault> {
    let items: Vec<&RawValue> = serde_json::from_str(text).map_err(|cause| syntax(&cause, 1))?;
    let (mut line, mut counted, mut found) = (1, 0, Vec::new());
    for item in items {
        let start = item.get().as_ptr().addr() - text.as_ptr().addr();
        line += text.get(counted..start).unwrap_or_default().matches('\n').count();
        counted = start;
        found.push(parse(item.get(), line));
    }
    Ok(Box::new(found.into_iter()))
}

fn parse(text: &str, line: usize) -> Result<Found, Fault> {
    let record = serde_json::from_str(text).map_err(|cause| syntax(&cause, line))?;
    Ok(Found { record, line, bytes: text.len() })
}

fn syntax(cause: &serde_json::Error, first_line: usize) -> Fault {
    let (line, message) = (first_line + cause.line().saturating_sub(1), cause.to_string());
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    format!("line {line}: {message}; give one JSON object on each line, or one array of objects")
}
