//! Makes descriptors from the headers in which a proxy describes its client's request.
//!
//! Most proxies set `X-Forwarded-*`, and ingress-nginx sets `X-Original-*`. Each passes on whatever a client
//! has put in the other kind, so a request that has both is refused unless they agree.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use url::form_urlencoded;

use crate::{
    limiter::Descriptor,
    policy::{Entry, Input, RequestDescriptor, ValueSource},
};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
const ORIGINAL_METHOD: HeaderName = HeaderName::from_static("x-original-method");
const ORIGINAL_URL: HeaderName = HeaderName::from_static("x-original-url");
const SENT_FROM: HeaderName = HeaderName::from_static("x-sent-from");

/// Why a request makes no descriptor.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("the policy needs the header {0}: make the proxy set it")]
    Missing(HeaderName),
    #[error("the headers {0} and {1} disagree: make the proxy set both, or remove one")]
    Disagree(HeaderName, HeaderName),
    /// Some frameworks read the first value, and others the last.
    #[error("the query gives {0:?} more than one value")]
    Repeated(String),
}

/// Returns `None` if the request lacks an optional header or parameter that the descriptor uses.
pub fn descriptor(
    wanted: &RequestDescriptor,
    headers: &HeaderMap,
) -> Result<Option<Descriptor>, Unusable> {
    let mut entries = Vec::with_capacity(wanted.entries.len());
    for (key, source) in &wanted.entries {
        entries.extend(value(source, headers)?.map(|value| Entry::new(key.clone(), value)));
    }
    Ok((entries.len() == wanted.entries.len()).then(|| Descriptor::costing(entries, 1)))
}

fn value(source: &ValueSource, headers: &HeaderMap) -> Result<Option<Bytes>, Unusable> {
    let addresses = || {
        let lines = headers.get_all(FORWARDED_FOR).into_iter().map(HeaderValue::as_bytes);
        lines.collect::<Vec<_>>().join(&b',')
    };
    let given = |input: &Input| match input {
        // A repeated header gives its first value, as in Envoy. The listener has dropped invalid headers.
        Input::Header(name) => {
            Ok(headers.get(name).map(|it| Bytes::copy_from_slice(it.as_bytes())))
        }
        Input::Query(name) => parameter(&Part::Uri.read(headers, query)?, name),
    };
    Ok(Some(match source {
        ValueSource::Text(text) => text.clone(),
        ValueSource::Addresses => addresses().into(),
        ValueSource::Address => {
            let list = addresses();
            let last = list.rsplit(|&byte| byte == b',').next().unwrap_or_default();
            Bytes::copy_from_slice(last.trim_ascii())
        }
        ValueSource::Method => Part::Method.read(headers, Bytes::copy_from_slice)?,
        ValueSource::Host => Part::Host.read(headers, host)?,
        ValueSource::Path => Part::Uri.read(headers, path)?,
        ValueSource::OrAddress { input, fallback, is_address } => {
            given(input)?.unwrap_or_else(|| fallback.caller(&addresses(), !is_address).into())
        }
        ValueSource::Optional(input) => return given(input),
    }))
}

/// A part of the client's request.
#[derive(Clone, Copy)]
enum Part {
    Method,
    Host,
    Uri,
}

impl Part {
    /// Returns what `pick` makes of this part.
    fn read(self, headers: &HeaderMap, pick: fn(&[u8]) -> Bytes) -> Result<Bytes, Unusable> {
        let get = |name: &HeaderName| headers.get(name).map(HeaderValue::as_bytes);
        let (method, url) = (get(&ORIGINAL_METHOD), get(&ORIGINAL_URL).and_then(split_url));
        let (name, original_name, original) = match self {
            Self::Method => (FORWARDED_METHOD, ORIGINAL_METHOD, method),
            Self::Host => (FORWARDED_HOST, ORIGINAL_URL, url.map(|(host, _)| host)),
            Self::Uri => (FORWARDED_URI, ORIGINAL_URL, url.map(|(_, uri)| uri)),
        };
        let picked = |part: Option<&[u8]>| part.filter(|part| !part.is_empty()).map(pick);
        let forwarded = picked(get(&name));
        // Some load balancers add an `X-Original-URL` too, but with only a path, and no method.
        let is_from_ingress =
            method.is_some() && (url.is_some() || headers.contains_key(SENT_FROM));
        if !is_from_ingress {
            return forwarded.ok_or(Unusable::Missing(name));
        }
        match picked(original) {
            None => Err(Unusable::Missing(original_name)),
            Some(original) if forwarded.is_none_or(|forwarded| forwarded == original) => {
                Ok(original)
            }
            Some(_) => Err(Unusable::Disagree(name, original_name)),
        }
    }
}

/// Splits an absolute URL into its host and the rest. The host is the client's `Host` header, which may have
/// a `?` or a `#` but no slash, so a URL parser would let the client hide its path.
fn split_url(url: &[u8]) -> Option<(&[u8], &[u8])> {
    let rest = url.strip_prefix(b"https://").or_else(|| url.strip_prefix(b"http://"))?;
    Some(rest.split_at(memchr::memchr(b'/', rest)?))
}

/// Drops a host's port, capitals and final dot, which a client can vary and still reach the same site.
fn host(given: &[u8]) -> Bytes {
    let after_brackets =
        memchr::memchr(b']', given).filter(|_| given.starts_with(b"[")).unwrap_or(0);
    let port = memchr::memchr(b':', &given[after_brackets..]).map(|at| after_brackets + at);
    let name = &given[..port.unwrap_or(given.len())];
    name.strip_suffix(b".").unwrap_or(name).to_ascii_lowercase().into()
}

fn path(uri: &[u8]) -> Bytes {
    Bytes::copy_from_slice(&uri[..memchr::memchr(b'?', uri).unwrap_or(uri.len())])
}

fn query(uri: &[u8]) -> Bytes {
    let uri = &uri[..memchr::memchr(b'#', uri).unwrap_or(uri.len())];
    Bytes::copy_from_slice(memchr::memchr(b'?', uri).map_or(&[], |at| &uri[at + 1..]))
}

/// Returns a parameter's value, decoded as a form's is. A semicolon separates too, as it does in some frameworks.
fn parameter(query: &[u8], name: &str) -> Result<Option<Bytes>, Unusable> {
    let mut values = query
        .split(|&byte| byte == b';')
        .flat_map(form_urlencoded::parse)
        .filter(|(key, _)| key == name)
        .map(|(_, value)| value);
    let first = values.next();
    match values.all(|other| Some(other) == first) {
        true => Ok(first.map(|value| value.into_owned().into())),
        false => Err(Unusable::Repeated(name.to_owned())),
    }
}
