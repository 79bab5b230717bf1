//! Checks a large JSON message's limits before it is decoded, which would take many times its size.

use std::{borrow::Cow, cell::Cell, fmt};

use serde::{
    Deserialize,
    de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor},
};
use tonic::Status;

use crate::proto::{self, ListLimit};

/// Fails on bad syntax, or on a list or domain that is too long.
pub fn precheck(json: &[u8]) -> Result<(), Status> {
    let refusal = Cell::new(None);
    let mut text = serde_json::Deserializer::from_slice(json);
    let read = Checker { field: "", refusal: &refusal }.deserialize(&mut text);
    read.and_then(|()| text.end())
        .map_err(|error| refusal.take().unwrap_or_else(|| super::invalid(error)))
}

#[derive(Clone, Copy)]
struct Checker<'a> {
    /// The name of the field whose value this is. Empty for an item of a list or a map.
    field: &'a str,
    /// Carries our own error out, since serde would turn it into a syntax error.
    refusal: &'a Cell<Option<Status>>,
}

impl Checker<'_> {
    fn pass_on<E: Error>(self, checked: Result<(), Status>) -> Result<(), E> {
        checked.map_err(|status| {
            self.refusal.set(Some(status));
            E::custom("refused")
        })
    }
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> DeserializeSeed<'de> for Checker<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E: Error>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Checker<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        match self.field {
            "domain" => self.pass_on(proto::check_domain(text.as_bytes())),
            _ => Ok(()),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (limit, mut count) = (ListLimit::of_field(self.field), 0);
        while list.next_element_seed(Checker { field: "", ..self })?.is_some() {
            count += 1;
            self.pass_on(limit.map_or(Ok(()), |limit| limit.check(count)))?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (limit, mut count) = (ListLimit::of_field(self.field), 0);
        while let Some(Key(key)) = object.next_key()? {
            count += 1;
            self.pass_on(limit.map_or(Ok(()), |limit| limit.check(count)))?;
            let field = if limit.is_some() { "" } else { &key };
            object.next_value_seed(Checker { field, refusal: self.refusal })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use prost_reflect::Kind;

    use crate::proto::{ListLimit, descriptor, rls, v1};

    #[test]
    fn every_list_in_a_request_has_a_limit() {
        let requests = [
            descriptor::<rls::RateLimitRequest>(),
            descriptor::<v1::CheckRequest>(),
            descriptor::<v1::SettleRequest>(),
            descriptor::<v1::RenewRequest>(),
            descriptor::<v1::ResetRequest>(),
            descriptor::<v1::ExplainRequest>(),
            descriptor::<v1::ImportRequest>(),
            descriptor::<v1::Grant>(),
            descriptor::<v1::Adjustment>(),
        ];
        let mut unchecked = Vec::from(requests.map(Result::unwrap));
        while let Some(message) = unchecked.pop() {
            for field in message.fields() {
                let has_limit = ListLimit::of_field(field.name()).is_some();
                assert_eq!(field.is_list() || field.is_map(), has_limit, "{}", field.full_name());
                assert!(!has_limit || field.json_name() == field.name(), "{}", field.full_name());
                if let Kind::Message(inner) = field.kind() {
                    unchecked.push(inner);
                }
            }
        }
    }
}
