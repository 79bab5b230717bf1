//! The `denial` setting: the response body that a denied caller gets.

use std::sync::Arc;

use super::{Problem, yaml::node::Field};

const MAX_BODY_BYTES: usize = 16 << 10;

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
    pub(super) fn read(field: &Field) -> Result<Self, Problem> {
        let Some(record) = field.records().next() else {
            let sends_none = field.choice(&[("none", true), ("problem", false)])?;
            return Ok(if sends_none { Self::None } else { Self::Problem });
        };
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
        Ok(Self::Own(Arc::new(Template { body: body.into(), content_type: content_type.into() })))
    }
}
