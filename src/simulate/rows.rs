//! Reads a trace's rows, from CSV, JSON Lines or a text log.

use std::io::{BufRead, Cursor, Read, Take};

use anyhow::{Result, bail, ensure};

use super::{
    access_log::{LogFormat, LogReader},
    cell::{Cell, MAX_COLUMNS, too_many_columns},
    container, json,
    proxy::{self, FORWARDED_FOR, Proxy},
    timing::TIME_COLUMNS,
    values::{Unit, read_time},
};
use crate::files::{SizeLimit, decoded, for_each_line, read_line};

/// A trace may start with up to this many lines that are not part of it, such as a title or a container's start-up.
pub const MAX_PREAMBLE_LINES: usize = 1_000;
const MAX_PREAMBLE_BYTES: usize = 4 << 20;
pub const LINE: SizeLimit = SizeLimit { what: "a line", bytes: 4 << 20 };
const CSV_BUFFER_BYTES: usize = 8 << 10;

pub enum Row<'a> {
    Cells(&'a [Cell<'a>]),
    /// One of a proxy's own messages, between the lines of its access log.
    Message,
    Unreadable(String),
}

/// Calls `on_row` with each line's number and row. If the columns' names are known in advance, `check_header`
/// gets them first. Columns that are not `wanted` may be left out.
pub fn read_rows(
    input: impl Read,
    format: Option<LogFormat>,
    wanted: &[String],
    check_header: impl FnOnce(&[String]) -> Result<()>,
    mut on_row: impl FnMut(u64, Row) -> Result<()>,
) -> Result<()> {
    let mut input = container::unwrapped(decoded(input))?;
    if let Some(format) = format {
        let reader = LogReader::new(format);
        check_header(&reader.columns())?;
        let reader =
            reader.only(|column| wanted.iter().any(|name| name.eq_ignore_ascii_case(column)));
        return for_each_line(input, LINE, |number, line| match reader.read(line) {
            Ok(cells) => on_row(number, Row::Cells(&cells)),
            Err(cause) => on_row(number, Row::Unreadable(cause)),
        });
    }
    let head = read_head(&mut input)?;
    let lines: Vec<_> = head.split_inclusive(|&byte| byte == b'\n').collect();
    match find_layout(&lines)? {
        Layout::Empty => Ok(()),
        Layout::Csv { header, delimiter } => {
            let input = Cursor::new(lines[header..].concat()).chain(input);
            let before = header as u64;
            read_csv(input, delimiter, before, check_header, |number, row| {
                on_row(before + number, row)
            })
        }
        Layout::Json => {
            let is_of_proxy = lines
                .iter()
                .any(|line| json::read(line, &[]).is_ok_and(|row| proxy::has_written(&row)));
            read_json(head.chain(input), is_of_proxy, wanted, on_row)
        }
    }
}

/// Reads the lines among which the trace's first one must be.
fn read_head(input: &mut impl BufRead) -> Result<Vec<u8>> {
    let (mut head, mut lines) = (Vec::new(), 0);
    while lines < MAX_PREAMBLE_LINES && head.len() <= MAX_PREAMBLE_BYTES {
        let start = head.len();
        if !read_line(input, &mut head, LINE)? {
            break;
        }
        lines += usize::from(!is_blank(&head[start..]));
    }
    Ok(head)
}

/// A spreadsheet saves a blank row as its delimiters.
fn is_blank(line: &[u8]) -> bool {
    line.iter().all(|byte| byte.is_ascii_whitespace() || b",;\"".contains(byte))
}

enum Layout {
    Empty,
    Json,
    /// `header` is the position of the line that names the columns.
    Csv {
        header: usize,
        delimiter: u8,
    },
}

/// Fails on a JSON array or a text log.
fn find_layout(lines: &[&[u8]]) -> Result<Layout> {
    let Some(first) = lines.iter().position(|line| !is_blank(line)) else {
        return Ok(Layout::Empty);
    };
    // Excel's way to name the delimiter.
    let declared = match lines[first].trim_ascii() {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter] => Some(*delimiter),
        _ => None,
    };
    let delimiter_of = |line: &[u8]| {
        let count = |delimiter: &u8| line.iter().filter(|byte| *byte == delimiter).count();
        declared.or([b'\t', b';', b','].into_iter().max_by_key(count)).unwrap_or(b',')
    };
    let csv = |header: usize| Layout::Csv { header, delimiter: delimiter_of(lines[header]) };
    let is_header = |line: &&[u8]| names_a_time(line, delimiter_of(line));
    if is_header(&lines[first]) {
        return Ok(csv(first));
    }
    let after_bracket = lines[first].trim_ascii().strip_prefix(b"[").map(<[u8]>::trim_ascii);
    if let Some([] | [b'{' | b']', ..]) = after_bracket {
        bail!("this is a JSON array: a trace has one object on each line");
    }
    for line in lines.iter().map(|line| line.trim_ascii()) {
        if line.starts_with(b"{") {
            return Ok(Layout::Json);
        }
        if let Some(format) = LogFormat::of(line) {
            bail!("this looks like an access log in text: give --format {}", format.name());
        }
    }
    let header = lines.iter().position(is_header).unwrap_or(first);
    let delimiter = delimiter_of(lines[header]);
    let is_time = |cell: &str| read_time(cell, Unit::S).is_ok();
    let is_row = |line: &&[u8]| {
        let cells = cells_of(lines[header], delimiter).into_iter().zip(cells_of(line, delimiter));
        cells.into_iter().any(|(name, cell)| is_time_column(&name) && is_time(&cell))
    };
    if let Some(at) = lines[..header].iter().position(is_row) {
        bail!("line {} is a row, but the header is below it, on line {}", at + 1, header + 1);
    }
    Ok(csv(header))
}

fn names_a_time(line: &[u8], delimiter: u8) -> bool {
    cells_of(line, delimiter).iter().any(|name| is_time_column(name))
}

fn is_time_column(name: &str) -> bool {
    TIME_COLUMNS.iter().any(|time| name.eq_ignore_ascii_case(time))
}

/// Splits a line roughly, with no regard for a delimiter inside quotes.
fn cells_of(line: &[u8], delimiter: u8) -> Vec<String> {
    let line = String::from_utf8_lossy(line);
    line.split(char::from(delimiter)).map(|cell| cell.trim().trim_matches('"').to_owned()).collect()
}

/// In a log that `is_of_proxy`, a line that describes no request is one of the proxy's own messages.
fn read_json(
    input: impl BufRead,
    is_of_proxy: bool,
    wanted: &[String],
    mut on_row: impl FnMut(u64, Row) -> Result<()>,
) -> Result<()> {
    let nested: Vec<_> = wanted.iter().filter(|name| name.contains('.')).cloned().collect();
    let wants_addresses = wanted.iter().any(|name| name.eq_ignore_ascii_case(FORWARDED_FOR));
    for_each_line(input, LINE, |number, line| match json::read(line, &nested) {
        Ok(mut cells) if is_of_proxy => {
            let Some(proxy) = Proxy::of(&cells) else { return on_row(number, Row::Message) };
            cells.extend(wants_addresses.then(|| proxy.forwarded_for(&cells)));
            on_row(number, Row::Cells(&cells))
        }
        Ok(cells) => on_row(number, Row::Cells(&cells)),
        Err(_) if is_of_proxy && !line.starts_with(b"{") => on_row(number, Row::Message),
        Err(cause) => on_row(number, Row::Unreadable(cause)),
    })
}

fn read_csv(
    input: impl Read,
    delimiter: u8,
    lines_before: u64,
    check_header: impl FnOnce(&[String]) -> Result<()>,
    mut on_row: impl FnMut(u64, Row) -> Result<()>,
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
            on_row(start, Row::Unreadable("a quoted cell runs on over several lines".to_owned()))?;
        } else if record.len() < names.len()
            || texts().skip(names.len()).any(|text| !text.is_empty())
        {
            on_row(
                number,
                Row::Unreadable(format!(
                    "{} cells, where the header has {}",
                    record.len(),
                    names.len()
                )),
            )?;
        } else {
            let cells = names.iter().zip(texts()).map(|(name, text)| Cell {
                column: name.into(),
                text: (!text.is_empty()).then(|| text.into()),
            });
            on_row(number, Row::Cells(&cells.collect::<smallvec::SmallVec<[Cell; 8]>>()))?;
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
