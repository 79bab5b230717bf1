//! The log: text or JSON lines on standard error.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::escape_as_in_json;

/// Past this many unwritten lines new ones are dropped: a stuck reader must not stop decisions.
const BUFFERED_LINES: usize = 4096;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy)]
pub struct LogSettings {
    pub format: LogFormat,
    pub level: LevelFilter,
}

impl LogSettings {
    /// Starts the process's log. Dropping the guard flushes it.
    pub fn init(self) -> WorkerGuard {
        let (writer, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(BUFFERED_LINES)
            .finish(Escaping(io::stderr()));
        let lines = fmt::layer().with_writer(writer).with_target(false);
        let lines = match self.format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        // Libraries stay silent: at their lower levels they print what callers and Redis send.
        let only_penstock = Targets::new().with_target(env!("CARGO_CRATE_NAME"), self.level);
        tracing_subscriber::registry().with(lines).with(only_penstock).init();
        guard
    }
}

/// Escapes control characters in the log. It receives whole lines, on the log's own thread.
struct Escaping(io::Stderr);

impl io::Write for Escaping {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write_all(&escape_as_in_json(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
