//! The `denial` setting: the body and the headers that a denied caller gets.

use std::sync::Arc;

use http::HeaderName;

use super::{Problem, yaml::node::Field};

const MAX_BODY_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 16;
/// Small, because a proxy has little room for a response's headers.
const MAX_HEADER_BYTES: usize = 2 << 10;

/// Headers that frame the response, or that Penstock writes itself, as it does those with `ratelimit` in the name.
const RESERVED: [&str; 10] = [
    "connection",
    "content-length",
    "content-type",
    "host",
    "keep-alive",
    "retry-after",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone, Debug, PartialEq)]
pub enum DenialBody {
    /// An RFC 9457 problem details document.
    Problem,
    None,
    Own(Arc<Template>),
}

#[derive(Debug, PartialEq)]
pub struct Template {
    pub body: String,
    pub content_type: String,
}

impl DenialBody {
    /// Returns `None` if the setting gives only headers.
    pub(super) fn read(field: &Field) -> Result<Option<Self>, Problem> {
        let Some(record) = field.records().next() else {
            let sends_none = field.choice(&[("none", true), ("problem", false)])?;
            return Ok(Some(if sends_none { Self::None } else { Self::Problem }));
        };
        if record.fields.len() == 1 && record.get("headers").is_some() {
            return Ok(None);
        }
        let body = record.text("body").filter(|body| body.len() <= MAX_BODY_BYTES);
        let body =
            body.ok_or_else(|| field.origin.problem("`denial` needs a `body` of at most 16 KiB"))?;
        let content_type =
            record.text("content_type").unwrap_or("text/plain; charset=utf-8").trim();
        if !content_type.contains('/')
            || content_type.contains(|c: char| !c.is_ascii() || c.is_control())
        {
            return Err(field
                .origin
                .problem("`content_type` must be a media type, such as text/html"));
        }
        Ok(Some(Self::Own(Arc::new(Template {
            body: body.into(),
            content_type: content_type.into(),
        }))))
    }
}

/// The operator's own headers, as names in lower case and their values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DenialHeaders(pub Arc<[(String, String)]>);

impl DenialHeaders {
    /// Returns `None` if the setting gives only a body.
    pub(super) fn read(denial: &Field) -> Result<Option<Self>, Problem> {
        let Some(given) = denial.records().find_map(|record| record.get("headers")) else {
            return Ok(None);
        };
        let (mut all, mut bytes) = (Vec::<(String, String)>::new(), 0);
        for field in given.records().flat_map(|record| &record.fields) {
            let (name, value) = (field.key.trim().to_ascii_lowercase(), field.text().trim());
            bytes += name.len() + value.len();
            let cause = if name.parse::<HeaderName>().is_err() {
                "is not the name of a header"
            } else if RESERVED.contains(&&*name) || name.contains("ratelimit") {
                "is set by Penstock or by the proxy"
            } else if all.iter().any(|(other, _)| *other == name) {
                "is given twice"
            } else if value.is_empty() || value.contains(|c: char| !c.is_ascii() || c.is_control())
            {
                "needs a value of one line, in ASCII"
            } else if all.len() == MAX_HEADERS || bytes > MAX_HEADER_BYTES {
                "is too much: a denial has at most 16 headers, and 2 KiB of them"
            } else {
                all.push((name, value.to_owned()));
                continue;
            };
            return Err(field.origin.problem(format!("{:?} {cause}", field.key)));
        }
        all.sort();
        Ok(Some(Self(all.into())))
    }
}
