//! The parsed YAML tree with its line numbers, and methods that read typed values from it.

use std::borrow::Cow;

use crate::{
    policy::{Origin, Problem, problem::suggest},
    time::{self, Micros},
};

pub type Text<'a> = Cow<'a, str>;

#[derive(Debug)]
pub enum Value<'a> {
    Null,
    Text(Text<'a>),
    Free(Box<serde_json::Value>),
    List(Vec<Value<'a>>),
    Record(Record<'a>),
}

#[derive(Debug)]
pub struct Record<'a> {
    pub origin: Origin,
    pub fields: Vec<Field<'a>>,
}

#[derive(Debug)]
pub struct Field<'a> {
    pub key: Text<'a>,
    pub origin: Origin,
    pub value: Value<'a>,
}

impl<'a> Record<'a> {
    /// Returns the field with this key. A key with no value counts as missing.
    pub fn get(&self, key: &str) -> Option<&Field<'a>> {
        self.fields.iter().find(|field| field.key == key && !matches!(field.value, Value::Null))
    }

    /// Returns a field's text. Empty text counts as missing.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key).map(Field::text).filter(|text| !text.is_empty())
    }

    pub fn flag(&self, key: &str) -> Result<bool, Problem> {
        self.get(key).map_or(Ok(false), Field::flag)
    }

    pub fn records(&self, key: &str) -> impl Iterator<Item = &Record<'a>> {
        self.get(key).into_iter().flat_map(Field::records)
    }
}

impl<'a> Field<'a> {
    pub fn text(&self) -> &str {
        self.texts().next().unwrap_or_default()
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.items().iter().map(|item| match item {
            Value::Text(text) => text,
            _ => "",
        })
    }

    pub fn records(&self) -> impl Iterator<Item = &Record<'a>> {
        self.items().iter().filter_map(|item| match item {
            Value::Record(record) => Some(record),
            _ => None,
        })
    }

    fn items(&self) -> &[Value<'a>] {
        match &self.value {
            Value::List(items) => items,
            single => std::slice::from_ref(single),
        }
    }

    pub fn invalid(&self, rule: &str) -> Problem {
        self.origin.problem(format!("`{}` {rule}, not {:?}", self.key, self.text()))
    }

    pub fn flag(&self) -> Result<bool, Problem> {
        parse_bool(self.text()).ok_or_else(|| self.invalid("must be true or false"))
    }

    pub fn number(&self, least: u64, most: u64) -> Result<u64, Problem> {
        parse_number(self.text())
            .filter(|number| (least..=most).contains(number))
            .ok_or_else(|| self.invalid(&format!("must be a whole number from {least} to {most}")))
    }

    pub fn span(&self, least: Micros, most: Micros) -> Result<Micros, Problem> {
        self.read_span(self.text(), least, most)
    }

    pub fn spans(&self, least: Micros, most: Micros) -> Result<Vec<Micros>, Problem> {
        self.texts().map(|text| self.read_span(text, least, most)).collect()
    }

    fn read_span(&self, text: &str, least: Micros, most: Micros) -> Result<Micros, Problem> {
        let span = time::parse_span(text)
            .map_err(|cause| self.origin.problem(format!("`{}`: {cause}", self.key)))?;
        if !(least..=most).contains(&span) {
            let least = time::format_span(least);
            let most = time::format_span(most);
            let cause = format!("`{}` must be from {least} to {most}, not {text:?}", self.key);
            return Err(self.origin.problem(cause));
        }
        Ok(span)
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Problem> {
        self.choose(self.text(), choices)
    }

    /// Looks up one of this field's words in `choices`, ignoring case.
    pub fn choose<T: Copy>(&self, word: &str, choices: &[(&str, T)]) -> Result<T, Problem> {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let hint = suggest(word, choices.iter().map(|(name, _)| *name));
            self.origin.problem(format!("`{}` cannot be {word:?}: {hint}", self.key))
        })
    }
}

/// Parses a YAML 1.1 boolean, as envoyproxy/ratelimit does.
pub fn parse_bool(text: &str) -> Option<bool> {
    let among = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match (among(["true", "yes", "on", "y"]), among(["false", "no", "off", "n"])) {
        (false, false) => None,
        (yes, _) => Some(yes),
    }
}

/// Parses a YAML 1.1 integer, in which a leading zero means octal.
fn parse_number(text: &str) -> Option<u64> {
    let digits = text.trim().trim_start_matches('+').replace('_', "");
    let prefixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)];
    let prefixed = prefixes.iter().find_map(|(prefix, radix)| {
        Some((digits.strip_prefix(prefix).filter(|rest| !rest.is_empty())?, *radix))
    });
    let (digits, radix) = prefixed.unwrap_or((&digits, 10));
    u64::from_str_radix(digits, radix).ok()
}
