//! Tests of the trace readers, on a sample of each format and on randomly damaged copies.

use std::io::{self, Read};

use fastrand::Rng;

use super::{
    Columns, LogFormat, LogReader, Units,
    rows::{Row, read_rows},
};
use crate::policy::testing::{damaged, fuzz, rules};

const SAMPLES: [(Option<LogFormat>, &str); 8] = [
    (Some(LogFormat::Envoy), include_str!("../../tests/logs/envoy.log")),
    (Some(LogFormat::Istio), include_str!("../../tests/logs/istio.log")),
    (Some(LogFormat::Combined), include_str!("../../tests/logs/combined.log")),
    (Some(LogFormat::Alb), include_str!("../../tests/logs/alb.log")),
    (
        None,
        "time;path;cost;duration\r\n1,5;\"/a\";2;1.5s\r\n\r\n01/Mar/2026:12:00:00 +0000;/b;-1;3\r",
    ),
    (
        None,
        "up\n{\"start_time\": \"2026-03-01T12:00:00Z\", \"path\": \"\\u00e9\", \"duration\": 3}\n",
    ),
    (None, include_str!("../../tests/logs/caddy.log")),
    (
        None,
        "2026-03-01T12:00:00Z stdout P {\"time\": 1, \n2026-03-01T12:00:00Z stdout F \"path\": 2}\n",
    ),
];

#[test]
fn every_format_gives_the_columns_that_it_names() {
    let expected = [
        ("method", "GET"),
        ("path", "/a?b=1"),
        ("response_code", "200"),
        ("bytes_sent", "12"),
        ("duration", "30"),
        ("authority", "shop.example"),
        ("remote_address", "198.51.100.7"),
        ("x_forwarded_for", "198.51.100.7"),
        ("downstream_remote_address", "[2001:db8::7]:51000"),
    ];
    for (format, line) in &SAMPLES[..4] {
        let reader = LogReader::new(format.unwrap());
        let cells = reader.read(line.trim().as_bytes()).unwrap();
        let mut names: Vec<_> = cells.iter().map(|cell| cell.column.to_string()).collect();
        let mut columns = reader.columns();
        names.sort();
        columns.sort();
        assert_eq!(names, columns);
        for (column, text) in expected {
            for cell in cells.iter().filter(|cell| cell.column == column) {
                assert_eq!(cell.text.as_deref(), Some(text.as_bytes()), "{format:?}: {column}");
            }
        }
    }
}

/// Gives a few bytes at a time, so that a line end can fall between two reads.
struct Trickle<'a>(&'a [u8], Rng);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = buffer.len().min(self.1.usize(1..9));
        self.0.read(&mut buffer[..most])
    }
}

/// Returns each row's line number, with its time and duration or its error.
fn rows(input: impl Read, format: Option<LogFormat>, columns: &mut Columns) -> Vec<String> {
    let mut rows = Vec::new();
    let outcome = read_rows(
        input,
        format,
        &[columns.wanted(), vec!["path".into(), "request.headers.x-api-key".into()]].concat(),
        columns.header_check(),
        |line, row| {
            let arrival = match row {
                Row::Cells(cells) => columns.read(cells),
                Row::Message => Err("a message".into()),
                Row::Unreadable(cause) => Err(cause),
            };
            rows.push(format!("{line} {:?}", arrival.map(|one| (one.at, one.duration))));
            Ok(())
        },
    );
    rows.extend(outcome.err().map(|error| error.to_string()));
    rows
}

#[test]
fn a_damaged_trace_reads_the_same_in_any_pieces() {
    let policy = rules("- { key: path, rate_limit: { unlimited: true } }");
    let columns = || {
        Columns::new((&policy, None), None, Vec::new(), Vec::new(), Units::default(), true).unwrap()
    };
    fuzz(|rng| {
        let (format, sample) = SAMPLES[rng.usize(..SAMPLES.len())];
        let trace = damaged(rng, sample.repeat(2).as_bytes());
        let format = format.filter(|_| rng.u8(..8) > 0);
        let whole = rows(&trace[..], format, &mut columns());
        let in_pieces = rows(Trickle(&trace, rng.fork()), format, &mut columns());
        assert_eq!(whole, in_pieces, "{}", trace.escape_ascii());
    });
}
