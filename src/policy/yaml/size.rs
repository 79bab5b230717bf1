//! Limits the size of YAML in memory, which can be far larger than the file. `1,` takes a hundred times its
//! two bytes, and an alias takes as much as everything that it refers to.

use std::{cell::Cell, fmt};

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use crate::policy::{MAX_FILE_BYTES, Origin, Problem, Source};

/// The bytes that each value counts towards `MAX_EXPANDED_BYTES`, in addition to its text.
const VALUE_OVERHEAD: usize = 16;
const MAX_EXPANDED_BYTES: usize = 3 * MAX_FILE_BYTES as usize;
pub const TOO_MANY_ALIASES: &str = "the aliases expand to more than 96 MiB";

impl Source {
    /// The maximum number of keys and list items, which allows twenty for each of 100,000 rules.
    pub const MAX_ITEMS: usize = 2_000_000;
    pub const TOO_MANY_ITEMS: &str =
        "the YAML has over 2,000,000 keys and list items, counting every file that is read with it";

    /// Applies the size limits for one file to the total of several files.
    pub fn check_together(sources: &[Self]) -> Result<(), Problem> {
        if sources.len() < 2 { Ok(()) } else { Self::check_sizes(sources) }
    }

    pub fn check_sizes<'s>(sources: impl IntoIterator<Item = &'s Self>) -> Result<(), Problem> {
        let (mut items, expanded) = (0, ExpandedSize::default());
        for Self { name, text } in sources {
            let at = |line| Origin { file: name.clone(), line };
            count_items(text, &mut items).map_err(|offset| {
                at(text[..offset].matches('\n').count() + 1).problem(Self::TOO_MANY_ITEMS)
            })?;
            // Any other fault is reported when the file is read, with its line.
            if may_have_aliases(text)
                && super::precheck(text).is_ok()
                && expanded.add_text(text).is_err()
                && expanded.is_too_large()
            {
                return Err(at(1).problem(format!("{TOO_MANY_ALIASES}, with the files before it")));
            }
        }
        Ok(())
    }
}

/// Adds the keys and list items of `text` to `count`. Fails with the offset of the first one over the limit.
///
/// This counts punctuation, because `serde_yaml` parses a whole document before it yields anything.
/// Punctuation in quoted text and comments counts too, so the count can be too high but never too low.
pub fn count_items(text: &str, count: &mut usize) -> Result<(), usize> {
    let bytes = text.as_bytes();
    // Between brackets, a key was counted at the bracket or comma before it.
    let mut key_is_counted = false;
    for (offset, byte) in bytes.iter().enumerate() {
        match byte {
            b'[' | b'{' | b',' => key_is_counted = true,
            b':' | b'-' | b'?' if !bytes.get(offset + 1).is_some_and(u8::is_ascii_graphic) => {
                if std::mem::take(&mut key_is_counted) && *byte == b':' {
                    continue;
                }
            }
            _ => continue,
        }
        *count += 1;
        if *count > Source::MAX_ITEMS {
            return Err(offset);
        }
    }
    Ok(())
}

fn may_have_aliases(text: &str) -> bool {
    text.contains('&') && text.contains('*')
}

/// The size of the values read so far, with each alias counted as what it stands for.
#[derive(Default)]
pub struct ExpandedSize(Cell<usize>);

impl ExpandedSize {
    pub fn add_value<E: Error>(&self, text_bytes: usize) -> Result<(), E> {
        self.0.set(self.0.get() + VALUE_OVERHEAD + text_bytes);
        if self.is_too_large() { Err(E::custom(TOO_MANY_ALIASES)) } else { Ok(()) }
    }

    fn is_too_large(&self) -> bool {
        self.0.get() > MAX_EXPANDED_BYTES
    }

    /// Adds the size of every document in `text`. Text with no aliases cannot expand, so it is not parsed.
    pub fn add_text(&self, text: &str) -> Result<(), serde_yaml::Error> {
        if !may_have_aliases(text) {
            return Ok(());
        }
        serde_yaml::Deserializer::from_str(text).try_for_each(|document| self.deserialize(document))
    }
}

impl<'de> DeserializeSeed<'de> for &ExpandedSize {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! add_scalars {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E: Error>(self $(, _: $type)?) -> Result<(), E> {
            self.add_value(0)
        }
    )*};
}

impl<'de> Visitor<'de> for &ExpandedSize {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    add_scalars!(visit_none(), visit_unit(), visit_bool(bool), visit_f64(f64));
    add_scalars!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.add_value(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self)?.is_some() {}
        self.add_value(0)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while map.next_entry_seed(self, self)?.is_some() {}
        self.add_value(0)
    }

    /// A value with a `!tag`.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        let ((), value) = tagged.variant_seed(self)?;
        value.newtype_variant_seed(self)
    }
}

#[cfg(test)]
mod tests {
    use super::count_items;

    #[test]
    fn a_rule_has_six_items_in_any_style() {
        for rule in [
            "- key: ip\n  value: 2001:db8::1\n  rate_limit:\n    unit: day\n    requests_per_unit: 9",
            "- key: a-b\r\n  value: b\r\n  rate_limit:\r\n    unit: day\r\n    requests_per_unit: 9",
            "- { key: a, value: b, rate_limit: { unit: day, requests_per_unit: 9 } }",
            r#"[{"key":"a","value":"b","rate_limit":{"unit":"day","requests_per_unit":9}}]"#,
            r#"[{"key": "a", "value": "b", "rate_limit": {"unit": "day", "requests_per_unit": 9}}]"#,
        ] {
            let mut count = 0;
            assert_eq!((count_items(rule, &mut count), count), (Ok(()), 6), "{rule}");
        }
    }
}
