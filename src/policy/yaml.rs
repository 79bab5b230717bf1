//! Parses YAML into [`Record`]s. This is the only module that uses `serde_yaml`.
//!
//! Parsing follows the schema, so that a value such as `1.10` stays text instead of becoming a number.
//! `serde_yaml` reports no positions, but it borrows keys from the source text, so a key's line can be
//! computed from its memory address.

pub mod dialect;
pub mod node;
mod precheck;
pub mod schema;
mod size;

use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    fmt,
};

use foldhash::HashMap;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value as Json;

pub(super) use self::size::count_items;
use self::{
    node::{Field, Record, Text, Value, parse_bool},
    precheck::{Fault, precheck, precheck_size},
    schema::{Shape, UnknownKey},
    size::{ExpandedSize, TOO_MANY_ALIASES},
};
use super::{Origin, Problem, Source};

/// Line numbers are indexed by blocks of this size rather than by line, so blank lines cannot bloat the
/// index.
const BLOCK_BYTES: usize = 128;
/// Error messages cut quoted values to this length, since a file that is not YAML can parse as one huge
/// value.
const MAX_QUOTED_CHARS: usize = 200;

/// Parses a file and returns its documents, skipping empty ones.
pub fn read_records<'a>(
    source: &'a Source,
    shape: &'static Shape,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<Record<'a>>, Problem> {
    let text = source.text.trim_start_matches('\u{feff}');
    let file = File {
        source,
        text,
        block_lines: block_lines(text),
        line: Cell::new(1),
        expanded_size: ExpandedSize::default(),
        refusal: RefCell::new(None),
        warnings: RefCell::new(Vec::new()),
    };
    precheck(text).map_err(|fault| file.at(fault.offset).problem(fault.cause))?;
    let mut documents = Vec::new();
    for document in serde_yaml::Deserializer::from_str(text) {
        match (Reader { file: &file, shape, merging: false }).deserialize(document) {
            Ok(Value::Record(record)) => documents.push(record),
            Ok(_) => {}
            Err(error) => return Err(file.to_problem(&error)),
        }
    }
    warnings.append(&mut file.warnings.borrow_mut());
    Ok(documents)
}

/// Deserializes YAML that is not a policy, with the same size limits.
pub fn read_plain_yaml<T: serde::de::DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    check_size(text)?;
    Ok(serde_yaml::from_str(text)?)
}

/// Like [`read_plain_yaml`], for a file of several documents.
pub fn read_yaml_documents<'a, T: serde::Deserialize<'a>>(text: &'a str) -> anyhow::Result<Vec<T>> {
    check_size(text)?;
    Ok(serde_yaml::Deserializer::from_str(text).map(T::deserialize).collect::<Result<_, _>>()?)
}

fn check_size(text: &str) -> anyhow::Result<()> {
    precheck_size(text).map_err(|Fault { offset, cause }| {
        anyhow::anyhow!("line {}: {cause}", count_line_ends(&text.as_bytes()[..offset]) + 1)
    })?;
    Ok(ExpandedSize::default().add_text(text)?)
}

fn count_line_ends(text: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', text).count()
}

fn block_lines(text: &str) -> Vec<usize> {
    let mut lines = vec![1];
    for (index, block) in text.as_bytes().chunks(BLOCK_BYTES).enumerate() {
        lines.push(lines[index] + count_line_ends(block));
    }
    lines
}

struct File<'a> {
    source: &'a Source,
    text: &'a str,
    /// The line on which each block of `BLOCK_BYTES` starts.
    block_lines: Vec<usize>,
    /// The line of the latest key.
    line: Cell<usize>,
    expanded_size: ExpandedSize,
    /// Holds an error raised by this module, since passing it through `serde_yaml` would lose its line
    /// number.
    refusal: RefCell<Option<Problem>>,
    warnings: RefCell<Vec<Problem>>,
}

impl File<'_> {
    fn here(&self) -> Origin {
        Origin { file: self.source.name.clone(), line: self.line.get() }
    }

    fn at(&self, offset: usize) -> Origin {
        Origin { line: self.line_of(offset), ..self.here() }
    }

    fn line_of(&self, offset: usize) -> usize {
        let block = offset / BLOCK_BYTES;
        self.block_lines[block]
            + count_line_ends(&self.text.as_bytes()[block * BLOCK_BYTES..offset])
    }

    fn offset_of(&self, borrowed: &str) -> Option<usize> {
        let offset = borrowed.as_ptr().addr().checked_sub(self.text.as_ptr().addr())?;
        (offset < self.text.len()).then_some(offset)
    }

    fn use_classic_key(&self, key: &str) {
        if let Some(offset) = self.offset_of(key) {
            self.line.set(self.line_of(offset));
        }
    }

    fn is_unquoted(&self, borrowed: &str) -> bool {
        self.offset_of(borrowed).is_some_and(|offset| !self.text[..offset].ends_with(['"', '\'']))
    }

    fn refuse<E: Error>(&self, cause: impl Into<String>) -> E {
        self.refusal.replace(Some(self.here().problem(cause)));
        E::custom("refused")
    }

    fn count_value<E: Error>(&self, text_bytes: usize) -> Result<(), E> {
        self.expanded_size.add_value(text_bytes).map_err(|_: E| self.refuse(TOO_MANY_ALIASES))
    }

    fn to_problem(&self, error: &serde_yaml::Error) -> Problem {
        self.refusal.take().unwrap_or_else(|| {
            let line = error.location().map_or(self.line.get(), |location| location.line());
            let mut cause =
                error.to_string().replace("repetition limit exceeded", TOO_MANY_ALIASES);
            let text = self.text.lines().nth(line - 1).unwrap_or_default();
            if text.trim_start_matches(' ').starts_with('\t') {
                cause.push_str(" (YAML is indented with spaces, and this line has a tab)");
            }
            Origin { line, ..self.here() }.problem(cause)
        })
    }
}

#[derive(Clone, Copy)]
struct Reader<'f, 'a> {
    file: &'f File<'a>,
    shape: &'static Shape,
    /// Set while reading the value of a `<<` merge key, which is a mapping of this shape or a list of them.
    merging: bool,
}

impl<'a> Reader<'_, 'a> {
    fn with_shape(self, shape: &'static Shape) -> Self {
        Self { shape, merging: false, ..self }
    }

    fn scalar<E: Error>(self, text: Text<'a>, json: Option<Json>) -> Result<Value<'a>, E> {
        self.file.count_value(text.len())?;
        match (self.shape, json) {
            (Shape::Free, Some(json)) => Ok(Value::Free(Box::new(json))),
            (
                Shape::Text
                | Shape::Texts
                | Shape::TextOrRecord(_)
                | Shape::TextOrNamed(_)
                | Shape::Free,
                _,
            ) => Ok(Value::Text(text)),
            _ => Err(self.wrong_shape(&format!("{:?}", format!("{text:.MAX_QUOTED_CHARS$}")))),
        }
    }

    fn expectation(&self) -> &'static str {
        match self.shape {
            Shape::Text => "a single value",
            Shape::Texts => "a word or a list of words",
            Shape::TextOrRecord(_) => "a word, or `key: value` pairs",
            Shape::TextOrNamed(_) => "a number, or `name: number` pairs",
            Shape::Free => "any value",
            Shape::List(_) => "a list, with `-` before each item",
            Shape::Named(_) | Shape::Record(_) => "`key: value` pairs",
        }
    }

    fn wrong_shape<E: Error>(&self, found: &str) -> E {
        self.file.refuse(format!("expected {}, not {found}", self.expectation()))
    }

    /// Returns the shape of a key's value, or `None` if the key is to be ignored.
    fn shape_under<E: Error>(&self, key: &str) -> Result<Option<&'static Shape>, E> {
        let schema = match self.shape {
            Shape::Record(schema) | Shape::TextOrRecord(schema) => schema,
            Shape::Named(shape) | Shape::TextOrNamed(shape) => return Ok(Some(shape)),
            free => return Ok(Some(free)),
        };
        if let Some((_, shape)) = schema.field(key) {
            return Ok(Some(shape));
        }
        match schema.unknown_key(key) {
            UnknownKey::Refused(cause) => Err(self.file.refuse(cause)),
            UnknownKey::Ignored(cause) => {
                self.file.warnings.borrow_mut().push(self.file.here().problem(cause));
                Ok(None)
            }
        }
    }

    /// Keeps one field for each key. The last written one wins, and a written key beats one merged with `<<`.
    /// The result has the written fields first, in their original order.
    fn resolve_duplicates(
        &self,
        mut written: Vec<Field<'a>>,
        merged: Vec<Field<'a>>,
    ) -> Vec<Field<'a>> {
        written.reverse();
        let written_count = written.len();
        written.extend(merged);
        let mut lines = HashMap::default();
        let (mut kept, mut written_kept) = (Vec::with_capacity(written.len()), 0);
        for (index, field) in written.into_iter().enumerate() {
            match lines.get(&field.key) {
                None => {
                    lines.insert(field.key.clone(), field.origin.line);
                    kept.push(field);
                    written_kept += usize::from(index < written_count);
                }
                Some(line) if index < written_count => {
                    let cause =
                        format!("{:?} is given again on line {line}, which wins", field.key);
                    self.file.warnings.borrow_mut().push(field.origin.problem(cause));
                }
                Some(_) => {}
            }
        }
        kept[..written_kept].reverse();
        kept.shrink_to_fit();
        kept
    }
}

impl<'a> DeserializeSeed<'a> for Reader<'_, 'a> {
    type Value = Value<'a>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Value<'a>, D::Error> {
        deserializer.deserialize_option(self)
    }
}

macro_rules! visit_typed_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E: Error>(self, value: $type) -> Result<Value<'a>, E> {
            self.scalar(value.to_string().into(), Some(value.into()))
        }
    )*};
}

impl<'a> Visitor<'a> for Reader<'_, 'a> {
    type Value = Value<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.expectation())
    }

    fn visit_none<E: Error>(self) -> Result<Value<'a>, E> {
        self.file.count_value(0).map(|()| Value::Null)
    }

    fn visit_some<D: Deserializer<'a>>(self, deserializer: D) -> Result<Value<'a>, D::Error> {
        match self.shape {
            Shape::Text => deserializer.deserialize_str(self),
            _ => deserializer.deserialize_any(self),
        }
    }

    visit_typed_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: Error>(self, text: &str) -> Result<Value<'a>, E> {
        self.scalar(text.to_owned().into(), None)
    }

    fn visit_borrowed_str<E: Error>(self, text: &'a str) -> Result<Value<'a>, E> {
        let typed = matches!(self.shape, Shape::Free) && self.file.is_unquoted(text);
        self.scalar(text.into(), typed.then(|| parse_bool(text)).flatten().map(Json::Bool))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut sequence: A) -> Result<Value<'a>, A::Error> {
        self.file.count_value(0)?;
        let item = match self.shape {
            shape if self.merging => shape,
            Shape::List(item) => item,
            Shape::Texts => &Shape::Text,
            Shape::Free => &Shape::Free,
            _ => return Err(self.wrong_shape("a list")),
        };
        let mut items = Vec::new();
        while let Some(value) = sequence.next_element_seed(self.with_shape(item))? {
            if matches!((&value, item), (Value::Null, Shape::Record(_))) {
                return Err(self.file.refuse("a list has an empty item here or just below"));
            }
            items.push(value);
        }
        Ok(Value::List(items))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Value<'a>, A::Error> {
        self.file.count_value(0)?;
        if matches!(self.shape, Shape::Text | Shape::Texts | Shape::List(_)) {
            return Err(self.wrong_shape("`key: value` pairs"));
        }
        let mut start = None;
        let mut written = Vec::new();
        let mut merged = Vec::new();
        while let Some(key) = map.next_key_seed(self.with_shape(&Shape::Text))? {
            let key = if let Value::Text(key) = key { key } else { Cow::Borrowed("null") };
            self.file.use_classic_key(&key);
            let origin = self.file.here();
            start.get_or_insert_with(|| origin.clone());
            if key == "<<" {
                collect_fields(map.next_value_seed(Self { merging: true, ..self })?, &mut merged);
            } else if let Some(shape) = self.shape_under(&key)? {
                written.push(Field {
                    key,
                    origin,
                    value: map.next_value_seed(self.with_shape(shape))?,
                });
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        let origin = start.unwrap_or_else(|| self.file.here());
        Ok(Value::Record(Record { origin, fields: self.resolve_duplicates(written, merged) }))
    }
}

fn collect_fields<'a>(value: Value<'a>, fields: &mut Vec<Field<'a>>) {
    match value {
        Value::Record(record) => fields.extend(record.fields),
        Value::List(items) => items.into_iter().for_each(|item| collect_fields(item, fields)),
        _ => {}
    }
}
