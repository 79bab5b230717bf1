//! Reads a trace's rows, from CSV, JSON Lines or a text log.

use std::{
    borrow::Cow,
    fmt,
    io::{BufRead, Cursor, Read, Take},
};

use anyhow::{Result, bail, ensure};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{
    access_log::{LogFormat, LogReader},
    cell::{Cell, TIME_COLUMNS},
};
use crate::files::{SizeLimit, decoded, for_each_line, read_line};

/// A container's log may start with up to this many lines that are not part of the trace.
pub const MAX_PREAMBLE_LINES: usize = 1_000;
const MAX_PREAMBLE_BYTES: usize = 4 << 20;
const LINE: SizeLimit = SizeLimit { what: "a line", bytes: 4 << 20 };
/// As many columns as a spreadsheet can have. It may save them all, even if they are empty.
const MAX_COLUMNS: usize = 16_384;
const CSV_BUFFER_BYTES: usize = 8 << 10;

/// Calls `on_row` with each line's number, and its cells or an error. If the columns' names are known in
/// advance, `check_header` gets them first. Columns that are not `wanted` may be left out.
pub fn read_rows(
    input: impl Read,
    format: Option<LogFormat>,
    wanted: &[String],
    check_header: impl FnOnce(&[String]) -> Result<()>,
    mut on_row: impl FnMut(u64, Result<&[Cell], String>) -> Result<()>,
) -> Result<()> {
    let mut input = decoded(input);
    if let Some(format) = format {
        let reader = LogReader::new(format);
        check_header(&reader.columns())?;
        let reader =
            reader.only(|column| wanted.iter().any(|name| name.eq_ignore_ascii_case(column)));
        return for_each_line(input, LINE, |number, line| {
            on_row(number, reader.read(line).as_deref().map_err(Clone::clone))
        });
    }
    let (mut head, mut blank_lines) = (Vec::new(), 0);
    loop {
        ensure!(read_line(&mut input, &mut head, LINE)?, "the trace is empty");
        // A spreadsheet saves a blank row as its delimiters.
        if !head.iter().all(|byte| byte.is_ascii_whitespace() || b",;\"".contains(byte)) {
            break;
        }
        (head, blank_lines) = (Vec::new(), blank_lines + 1);
    }
    let count = |delimiter: &u8| head.iter().filter(|byte| *byte == delimiter).count();
    let delimiter = [b'\t', b';', b','].into_iter().max_by_key(count).unwrap_or(b',');
    let is_json = !names_a_time(&head, delimiter) && find_json(&mut input, &mut head)?;
    let input = Cursor::new(head).chain(input);
    let mut on_row = |number, row: Result<&[Cell], String>| on_row(blank_lines + number, row);
    if !is_json {
        return read_csv(input, delimiter, blank_lines, check_header, on_row);
    }
    for_each_line(input, LINE, |number, line| match serde_json::from_slice::<JsonRow>(line) {
        Ok(row) => on_row(number, Ok(&row.0)),
        Err(error) => {
            on_row(number, Err(format!("not a JSON object: {error}").replace(" at line 1", ",")))
        }
    })
}

fn names_a_time(line: &[u8], delimiter: u8) -> bool {
    String::from_utf8_lossy(line).split(char::from(delimiter)).any(|name| {
        TIME_COLUMNS.iter().any(|time| name.trim().trim_matches('"').eq_ignore_ascii_case(time))
    })
}

/// Appends lines to `head`, and returns whether one starts a JSON object. Fails on a JSON array or text log.
fn find_json(input: &mut impl BufRead, head: &mut Vec<u8>) -> Result<bool> {
    let after_bracket = head.trim_ascii().strip_prefix(b"[").map(<[u8]>::trim_ascii);
    if let Some([] | [b'{' | b']', ..]) = after_bracket {
        bail!("this is a JSON array: a trace has one object on each line");
    }
    let mut start = 0;
    for _ in 0..MAX_PREAMBLE_LINES {
        let line = head[start..].trim_ascii();
        if line.starts_with(b"{") {
            return Ok(true);
        }
        if let Some(format) = LogFormat::of(line) {
            bail!("this looks like an access log in text: give --format {}", format.name());
        }
        start = head.len();
        if start > MAX_PREAMBLE_BYTES || !read_line(input, head, LINE)? {
            break;
        }
    }
    Ok(false)
}

fn read_csv(
    input: impl Read,
    delimiter: u8,
    lines_before: u64,
    check_header: impl FnOnce(&[String]) -> Result<()>,
    mut on_row: impl FnMut(u64, Result<&[Cell], String>) -> Result<()>,
) -> Result<()> {
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .flexible(true)
        .has_headers(false)
        .buffer_capacity(CSV_BUFFER_BYTES)
        .from_reader(input.take(0));
    let mut record = csv::ByteRecord::new();
    read_record(&mut reader, &mut record, lines_before)?;
    ensure!(record.len() <= MAX_COLUMNS, too_many_columns());
    let names = record.iter().map(|name| String::from_utf8_lossy(name).trim().to_owned());
    let names: Vec<_> = names.collect();
    check_header(&names)?;
    while read_record(&mut reader, &mut record, lines_before)? {
        // Number the row from the reader's position, since the record's own is from before any blank lines.
        let start = record.position().map_or(0, csv::Position::line);
        let end = reader.position().line();
        let number = end.saturating_sub(1).max(start);
        let texts = || record.iter().map(<[u8]>::trim_ascii);
        if texts().all(<[u8]>::is_empty) {
            continue;
        }
        if record.as_slice().contains(&b'\n') {
            on_row(start, Err("a quoted cell runs on over several lines".to_owned()))?;
        } else if record.len() < names.len()
            || texts().skip(names.len()).any(|text| !text.is_empty())
        {
            on_row(
                number,
                Err(format!("{} cells, where the header has {}", record.len(), names.len())),
            )?;
        } else {
            let cells = names.iter().zip(texts()).map(|(name, text)| Cell {
                column: name.into(),
                text: (!text.is_empty()).then(|| text.into()),
            });
            on_row(number, Ok(&cells.collect::<smallvec::SmallVec<[Cell; 8]>>()))?;
        }
    }
    Ok(())
}

/// Reads one record, or returns false at the end. It bounds the row's length, which the CSV reader does not.
fn read_record(
    reader: &mut csv::Reader<Take<impl Read>>,
    record: &mut csv::ByteRecord,
    lines_before: u64,
) -> Result<bool> {
    let line = lines_before + reader.position().line();
    reader.get_mut().set_limit(LINE.bytes + 1 + CSV_BUFFER_BYTES as u64);
    let is_read = reader.read_byte_record(record)?;
    ensure!(reader.get_ref().limit() > 0, "line {line}: {LINE}, or a quote is never closed");
    Ok(is_read)
}

fn too_many_columns() -> String {
    format!("a trace has at most {MAX_COLUMNS} columns")
}

/// An object's members in their order, borrowed where they can be.
struct JsonRow<'a>(Vec<Cell<'a>>);

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Deserialize<'a> for JsonRow<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(8)))
    }
}

impl<'a> Visitor<'a> for JsonRow<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(name), raw)) = map.next_entry::<Text, &RawValue>()? {
            if self.0.len() == MAX_COLUMNS {
                return Err(serde::de::Error::custom(too_many_columns()));
            }
            let text = match raw.get() {
                "null" | "\"\"" => None,
                quoted if quoted.starts_with('"') => {
                    match serde_json::from_str(quoted).map_err(serde::de::Error::custom)? {
                        Text(Cow::Borrowed(text)) => Some(text.as_bytes().into()),
                        Text(Cow::Owned(text)) => Some(text.into_bytes().into()),
                    }
                }
                other => Some(other.as_bytes().into()),
            };
            self.0.push(Cell { column: name, text });
        }
        Ok(self)
    }
}
