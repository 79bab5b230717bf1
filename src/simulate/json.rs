//! Reads a line of JSON Lines into cells.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::cell::{Cell, MAX_COLUMNS, too_many_columns};

/// Returns a cell for each member, and one for each of the `nested` names, such as `request.host`, that is there.
pub fn read<'a>(line: &'a [u8], nested: &'a [String]) -> Result<Vec<Cell<'a>>, String> {
    let JsonRow(mut cells) = serde_json::from_slice(line)
        .map_err(|error| format!("not a JSON object: {error}").replace(" at line 1", ","))?;
    for name in nested {
        let found = find_below(&cells, name);
        cells.extend(found.map(|text| Cell { column: name.into(), text }));
    }
    Ok(cells)
}

/// Follows a dotted name into the members that are objects. A list, as of a header's values, gives its first item.
pub fn find_below<'a>(members: &[Cell<'a>], name: &str) -> Option<Option<Cow<'a, [u8]>>> {
    members.iter().find_map(|Cell { column, text }| {
        let (start, rest) = name.split_at_checked(column.len())?;
        let rest = rest.strip_prefix('.').filter(|_| start.eq_ignore_ascii_case(column))?;
        let Some(Cow::Borrowed(object)) = *text else { return None };
        let JsonRow(inner) = serde_json::from_slice(object).ok()?;
        let Some(found) = inner.iter().find(|cell| cell.is(rest)) else {
            return find_below(&inner, rest);
        };
        if let Some(Cow::Borrowed(text)) = found.text
            && let Ok(list) = serde_json::from_slice::<Vec<&RawValue>>(text)
        {
            return Some(list.first().and_then(|first| text_of(first).ok()?));
        }
        Some(found.text.clone())
    })
}

fn text_of(raw: &RawValue) -> serde_json::Result<Option<Cow<'_, [u8]>>> {
    Ok(match raw.get() {
        "null" | "\"\"" => None,
        quoted if quoted.starts_with('"') => match serde_json::from_str(quoted)? {
            Text(Cow::Borrowed(text)) => Some(text.as_bytes().into()),
            Text(Cow::Owned(text)) => Some(text.into_bytes().into()),
        },
        other => Some(other.as_bytes().into()),
    })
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
            let text = text_of(raw).map_err(serde::de::Error::custom)?;
            self.0.push(Cell { column: name, text });
        }
        Ok(self)
    }
}
