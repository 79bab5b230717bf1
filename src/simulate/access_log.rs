//! Reads a line of a proxy's default text log into the columns that a JSON log would have.

use std::borrow::Cow;

use clap::ValueEnum;
use indexmap::IndexSet;
use jiff::{SignedDuration, Timestamp};
use smallvec::SmallVec;

use super::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum LogFormat {
    /// Envoy's default
    Envoy,
    /// Istio's default
    Istio,
    /// The combined or common log of nginx and Apache
    Combined,
    /// An AWS Application Load Balancer's
    Alb,
}

/// A line's fields in order, with the brackets or quotes around them. `_` is skipped. `request` is split into
/// several columns, `client` loses its port, and the `seconds` fields are summed as `duration`. A line that
/// stops before its `start_time` gets one from those and from `end`.
const ENVOY: &str = r#"[start_time] "request" response_code response_flags bytes_received bytes_sent
    duration upstream_service_time "x_forwarded_for" "user_agent" "request_id" "authority" "upstream_host""#;
const ISTIO: &str = r#"[start_time] "request" response_code response_flags response_code_details
    connection_termination_details "upstream_transport_failure_reason" bytes_received bytes_sent duration
    upstream_service_time "x_forwarded_for" "user_agent" "request_id" "authority" "upstream_host"
    upstream_cluster upstream_local_address downstream_local_address downstream_remote_address
    requested_server_name route_name"#;
const COMBINED: &str = r#"remote_address _ remote_user [start_time] "request" response_code bytes_sent
    "referer" "user_agent""#;
const ALB: &str = r#"_ end _ client upstream_host seconds seconds seconds response_code _ bytes_received
    bytes_sent "request" "user_agent" _ _ _ "request_id" "requested_server_name" "_" _ start_time"#;

/// The common log format has only this many of the combined format's fields.
const COMMON_FIELDS: usize = 7;
/// A load balancer's line may stop after this many fields, since the rest were added over the years.
const LEAST_ALB_FIELDS: usize = 14;

pub type Cells<'a> = SmallVec<[Cell<'a>; 6]>;

#[derive(Clone, Copy, PartialEq)]
enum Wrap {
    Bare,
    Brackets,
    Quotes,
}

/// What becomes of a field.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    None,
    Column(&'static str),
    Request,
    Client,
    Seconds,
    End,
}

pub struct LogReader {
    format: LogFormat,
    fields: Vec<(Wrap, Use)>,
}

impl LogFormat {
    /// Guesses a line's format. The guess is only for error messages, and is never used to read a trace.
    pub fn of(line: &[u8]) -> Option<Self> {
        Self::value_variants()
            .iter()
            .copied()
            .find(|&format| LogReader::new(format).try_read(line).is_ok())
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether the format escapes quotes, and allows extra fields at the end. Envoy's logs do neither.
    fn escapes(self) -> bool {
        matches!(self, Self::Combined | Self::Alb)
    }
}

impl LogReader {
    pub fn new(format: LogFormat) -> Self {
        let layout = match format {
            LogFormat::Envoy => ENVOY,
            LogFormat::Istio => ISTIO,
            LogFormat::Combined => COMBINED,
            LogFormat::Alb => ALB,
        };
        let field = |word: &'static str| {
            let purpose = match word.trim_matches(['[', ']', '"']) {
                "_" => Use::None,
                "request" => Use::Request,
                "client" => Use::Client,
                "seconds" => Use::Seconds,
                "end" => Use::End,
                name => Use::Column(name),
            };
            (wrap_of(word.as_bytes()), purpose)
        };
        Self { format, fields: layout.split_whitespace().map(field).collect() }
    }

    pub fn columns(&self) -> Vec<String> {
        let columns = self.fields.iter().flat_map(|&(_, purpose)| self.columns_of(purpose));
        columns.collect::<IndexSet<_>>().into_iter().map(str::to_owned).collect()
    }

    /// Returns a reader that skips the fields with no wanted column, which is much quicker.
    pub fn only(&self, is_wanted: impl Fn(&str) -> bool) -> Self {
        let field = |&(wrap, purpose): &(Wrap, Use)| {
            (
                wrap,
                if self.columns_of(purpose).into_iter().any(&is_wanted) {
                    purpose
                } else {
                    Use::None
                },
            )
        };
        Self { format: self.format, fields: self.fields.iter().map(field).collect() }
    }

    fn columns_of(&self, purpose: Use) -> Vec<&'static str> {
        match purpose {
            Use::None => vec![],
            Use::Column(name) => vec![name],
            Use::Request if self.format == LogFormat::Alb => {
                vec!["method", "authority", "path", "protocol"]
            }
            Use::Request => vec!["method", "path", "protocol"],
            Use::Client => vec!["remote_address"],
            Use::Seconds => vec!["duration", "start_time"],
            Use::End => vec!["start_time"],
        }
    }

    pub fn read<'a>(&self, line: &'a [u8]) -> Result<Cells<'a>, String> {
        self.try_read(line).map_err(|field| match LogFormat::of(line) {
            Some(other) => format!("this looks like --format {}", other.name()),
            None if line.starts_with(b"{") => "this is JSON, which needs no --format".to_owned(),
            None => format!(
                "not a line of the format {}, from its field {field} on",
                self.format.name()
            ),
        })
    }

    /// Fails with the number of the first field that does not fit.
    fn try_read<'a>(&self, line: &'a [u8]) -> Result<Cells<'a>, usize> {
        let (mut cells, mut rest, mut seconds) = (Cells::new(), line, Some(0.0));
        let mut end = &[][..];
        for (number, &(wrap, purpose)) in (1_usize..).zip(&self.fields) {
            if rest.is_empty() && self.format == LogFormat::Combined && number == COMMON_FIELDS + 1
            {
                return Ok(cells);
            }
            if rest.is_empty() && self.format == LogFormat::Alb && number > LEAST_ALB_FIELDS {
                let text = start_before(end, seconds.unwrap_or(0.0)).ok_or(2_usize)?;
                cells.push(Cell {
                    column: "start_time".into(),
                    text: Some(text.into_bytes().into()),
                });
                break;
            }
            let text;
            (text, rest) = self.take(wrap, rest).ok_or(number)?;
            match purpose {
                Use::None => {}
                Use::End => end = text,
                Use::Request => self.add_request(text, &mut cells),
                Use::Client => cells.push(cell("remote_address", without_port(text))),
                Use::Seconds => {
                    seconds = seconds.zip(read_seconds(text)).map(|(sum, more)| sum + more)
                }
                Use::Column(name) => cells.push(cell(name, text)),
            }
        }
        if !rest.is_empty() && !self.format.escapes() {
            return Err(self.fields.len() + 1);
        }
        if self.fields.iter().any(|(_, purpose)| *purpose == Use::Seconds) {
            let milliseconds = seconds.map(|seconds: f64| (seconds * 1e3).round() as u64);
            let text = milliseconds.map(|number| Cow::Owned(number.to_string().into()));
            cells.push(Cell { column: "duration".into(), text });
        }
        Ok(cells)
    }

    /// Splits the next field off `line`. Returns its text and the rest of the line.
    fn take<'a>(&self, wrap: Wrap, line: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        if line.is_empty() || wrap_of(line) == Wrap::Quotes && wrap == Wrap::Bare {
            return None;
        }
        let (text, after) = match wrap {
            Wrap::Bare => line.split_at(memchr::memchr(b' ', line).unwrap_or(line.len())),
            Wrap::Brackets => self.enclosed(line.strip_prefix(b"[")?, b']')?,
            Wrap::Quotes => self.enclosed(line.strip_prefix(b"\"")?, b'"')?,
        };
        Some((text, after.trim_ascii_start()))
    }

    /// Splits `text` at the first unescaped `close` that is followed by a space or the end of the line.
    fn enclosed<'a>(&self, text: &'a [u8], close: u8) -> Option<(&'a [u8], &'a [u8])> {
        let is_escaped = |at: usize| {
            let backslashes = text[..at].iter().rev().take_while(|&&byte| byte == b'\\');
            self.format.escapes() && backslashes.count() % 2 == 1
        };
        let is_end =
            |&at: &usize| text.get(at + 1).is_none_or(|&next| next == b' ') && !is_escaped(at);
        let end = memchr::memchr_iter(close, text).find(is_end)?;
        Some((&text[..end], &text[end + 1..]))
    }

    /// Splits `METHOD TARGET PROTOCOL`. Anything else, such as a TLS handshake, gives three empty cells.
    fn add_request<'a>(&self, text: &'a [u8], cells: &mut Cells<'a>) {
        let parts = memchr::memchr(b' ', text).zip(memchr::memrchr(b' ', text));
        let [method, mut path, protocol] = match parts.filter(|(first, last)| first < last) {
            Some((first, last)) => [&text[..first], &text[first + 1..last], &text[last + 1..]],
            None => [&[][..]; 3],
        };
        if self.format == LogFormat::Alb {
            let url = memchr::memmem::find(path, b"://").map_or(path, |at| &path[at + 3..]);
            let authority;
            (authority, path) = url.split_at(memchr::memchr(b'/', url).unwrap_or(url.len()));
            let usual =
                [&b":443"[..], b":80"].iter().find_map(|port| authority.strip_suffix(*port));
            cells.push(cell("authority", usual.unwrap_or(authority)));
        }
        cells.extend([cell("method", method), cell("path", path), cell("protocol", protocol)]);
    }
}

fn wrap_of(text: &[u8]) -> Wrap {
    match text.first() {
        Some(b'[') => Wrap::Brackets,
        Some(b'"') => Wrap::Quotes,
        _ => Wrap::Bare,
    }
}

fn cell<'a>(column: &'static str, text: &'a [u8]) -> Cell<'a> {
    Cell { column: column.into(), text: (!matches!(text, b"" | b"-")).then(|| text.into()) }
}

fn without_port(client: &[u8]) -> &[u8] {
    let host = memchr::memrchr(b':', client).map_or(client, |at| &client[..at]);
    host.strip_prefix(b"[").and_then(|host| host.strip_suffix(b"]")).unwrap_or(host)
}

fn start_before(end: &[u8], seconds: f64) -> Option<String> {
    let end: Timestamp = str::from_utf8(end).ok()?.parse().ok()?;
    Some(end.checked_sub(SignedDuration::try_from_secs_f64(seconds).ok()?).ok()?.to_string())
}

/// A load balancer writes -1 for a stage that never ended.
fn read_seconds(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok().filter(|&seconds| seconds >= 0.0)
}
