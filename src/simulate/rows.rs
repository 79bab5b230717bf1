//! Reads a trace's rows, from CSV or JSON Lines.

use std::{
    borrow::Cow,
    fmt,
    io::{BufRead, BufReader, Cursor, Read},
};

use anyhow::{Result, bail};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

const MAX_LINE_BYTES: usize = 4 << 20;

pub struct Cell<'a> {
    pub column: Cow<'a, str>,
    /// None if it is empty.
    pub text: Option<Cow<'a, [u8]>>,
}

/// Gives `on_row` each line's number with its cells, or with why it has none. A CSV file's header is
/// shown to `check_header` first.
pub fn read_rows(
    input: impl Read,
    check_header: impl FnOnce(&[String]) -> Result<()>,
    mut on_row: impl FnMut(u64, Result<&[Cell], String>) -> Result<()>,
) -> Result<()> {
    let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    let mut input = BufReader::with_capacity(1 << 16, decoded);
    let mut line = Vec::new();
    let mut number = 0;
    while line.trim_ascii().is_empty() {
        number += 1;
        if !read_line(&mut input, &mut line)? {
            bail!("the trace is empty");
        }
    }
    if line.trim_ascii().starts_with(b"[") {
        bail!("this is a JSON array: a trace has one object on each line");
    }
    if line.trim_ascii().contains(&b'\r') {
        bail!("its lines end in CR alone: save it with LF or CRLF");
    }
    if !line.trim_ascii().starts_with(b"{") {
        let count = |delimiter: &u8| line.iter().filter(|byte| *byte == delimiter).count();
        let delimiter = [b'\t', b';', b','].into_iter().max_by_key(count).unwrap_or(b',');
        return read_csv(
            Cursor::new(line).chain(input),
            delimiter,
            check_header,
            |csv_line, row| on_row(number - 1 + csv_line, row),
        );
    }
    loop {
        if !line.trim_ascii().is_empty() {
            match serde_json::from_slice::<JsonRow>(&line) {
                Ok(row) => on_row(number, Ok(&row.0))?,
                Err(error) => on_row(
                    number,
                    Err(format!("not a JSON object: {error}").replace(" at line 1", ",")),
                )?,
            }
        }
        number += 1;
        if !read_line(&mut input, &mut line)? {
            return Ok(());
        }
    }
}

fn read_line(input: &mut impl BufRead, line: &mut Vec<u8>) -> Result<bool> {
    line.clear();
    if input.take(MAX_LINE_BYTES as u64).read_until(b'\n', line)? == MAX_LINE_BYTES {
        bail!("a line has at most 4 MiB");
    }
    Ok(!line.is_empty())
}

fn read_csv(
    input: impl Read,
    delimiter: u8,
    check_header: impl FnOnce(&[String]) -> Result<()>,
    mut on_row: impl FnMut(u64, Result<&[Cell], String>) -> Result<()>,
) -> Result<()> {
    // The reader counts lines by `\n`, so that alone ends one; a `\r` is trimmed with the last cell.
    let mut reader = csv::ReaderBuilder::new()
        .terminator(csv::Terminator::Any(b'\n'))
        .delimiter(delimiter)
        .flexible(true)
        .from_reader(input);
    let names =
        reader.byte_headers()?.iter().map(|name| String::from_utf8_lossy(name).trim().to_owned());
    let names: Vec<_> = names.collect();
    let mut record = csv::ByteRecord::new();
    check_header(&names)?;
    while reader.read_byte_record(&mut record)? {
        // Where the reader has got to: its own start position is from before any blank lines.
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
