//! Removes what a container runtime, `kubectl logs` or Compose has put around each line of a log.

use std::{
    borrow::Cow,
    io::{self, BufRead, BufReader, Cursor, Read},
    sync::LazyLock,
};

use anyhow::Result;
use regex::bytes::Regex;
use serde::Deserialize;

use super::rows::LINE;
use crate::files::read_line;

/// A container's name, and then a time with perhaps the stream and the tag of the Kubernetes log format.
static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"\[pod/[^\] ]+\] |[\w.-]+ +\| ";
    let time = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)";
    Regex::new(&format!("(?-u)^(?:{name})?(?:{time} (?:(stdout|stderr) ([FP]) ?)?)?"))
        .expect("the pattern is a constant")
});

/// A line of Docker's `json-file` log.
#[derive(Deserialize)]
struct DockerLine {
    log: String,
    stream: String,
}

/// A line, or a part of a long one.
struct Piece<'a> {
    text: Cow<'a, [u8]>,
    is_stderr: bool,
    is_last: bool,
}

/// Returns `None` if the line has nothing around it.
fn unwrap(line: &[u8]) -> Option<Piece<'_>> {
    if line.starts_with(br#"{"log":"#) {
        let DockerLine { log, stream } = serde_json::from_slice(line).ok()?;
        let text =
            log.trim_end_matches(['\r', '\n']).replace(['\r', '\n'], " ").into_bytes().into();
        return Some(Piece { text, is_stderr: stream == "stderr", is_last: log.ends_with('\n') });
    }
    let prefix = PREFIX.captures(line).filter(|prefix| !prefix[0].is_empty())?;
    let is = |group, text: &[u8]| prefix.get(group).is_some_and(|found| found.as_bytes() == text);
    Some(Piece {
        text: line[prefix[0].len()..].into(),
        is_stderr: is(1, b"stderr"),
        is_last: !is(2, b"P"),
    })
}

/// Returns the log that the container itself wrote, if the first line shows that it came through a runtime.
pub fn unwrapped<'a>(mut input: impl BufRead + 'a) -> Result<Box<dyn BufRead + 'a>> {
    let mut head = Vec::new();
    while head.iter().all(u8::is_ascii_whitespace)
        && head.len() < 1 << 10
        && read_line(&mut input, &mut head, LINE)?
    {}
    let is_wrapped = unwrap(head.trim_ascii()).is_some();
    let input = Cursor::new(head).chain(input);
    Ok(match is_wrapped {
        true => Box::new(BufReader::new(Unwrapper {
            input,
            started: Default::default(),
            ready: Cursor::default(),
        })),
        false => Box::new(input),
    })
}

/// Gives one line for each that it reads, so that line numbers hold. All but the last part of a line are blank.
struct Unwrapper<R> {
    input: R,
    /// The earlier parts of the current line of standard output, and of standard error.
    started: [Vec<u8>; 2],
    ready: Cursor<Vec<u8>>,
}

impl<R: BufRead> Unwrapper<R> {
    /// Returns an empty line at the end of the input.
    fn next_line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        if !read_line(&mut self.input, &mut line, LINE)? {
            // A line that never ended is passed on, so that it is reported.
            return Ok(self
                .started
                .iter_mut()
                .find(|it| !it.is_empty())
                .map(std::mem::take)
                .unwrap_or_default());
        }
        let Some(piece) = unwrap(line.strip_suffix(b"\n").unwrap_or(&line)) else {
            return Ok(line);
        };
        let started = &mut self.started[usize::from(piece.is_stderr)];
        started.extend(&*piece.text);
        anyhow::ensure!(started.len() as u64 <= LINE.bytes, "{LINE}");
        let mut whole = if piece.is_last { std::mem::take(started) } else { Vec::new() };
        whole.push(b'\n');
        Ok(whole)
    }
}

impl<R: BufRead> Read for Unwrapper<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.fill_buf()?.is_empty() {
            self.ready = Cursor::new(self.next_line().map_err(io::Error::other)?);
        }
        self.ready.read(buffer)
    }
}
