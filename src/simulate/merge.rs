//! Reads several files of a trace at once, each on its own thread, and merges their rows by time. So the files
//! may follow each other, as after a rotation, or overlap, as those of several proxies do.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    io::{BufRead, BufReader, Read},
    mem, panic,
    sync::mpsc::{self, Receiver, SyncSender},
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow, ensure};
use flate2::bufread::MultiGzDecoder;

use super::{
    Arrival,
    access_log::LogFormat,
    columns::Columns,
    rows::{MAX_PREAMBLE_LINES, Row, read_rows},
};
use crate::time::Micros;

const CHUNK: usize = 256;
const CHUNK_BYTES: usize = 128 << 10;
const GZIP: [u8; 2] = [0x1f, 0x8b];

pub struct TraceFile {
    pub name: String,
    pub input: Box<dyn Read + Send>,
}

/// What a line has turned out to be.
pub enum Line {
    Call(Arrival),
    /// A row that `--where` leaves out.
    LeftOut,
    Message,
    Unreadable(String),
}

/// Lines with their numbers.
type Chunk = Vec<(u64, Line)>;

/// Calls `on_line` with each line's file, number and meaning. Returns `columns` with what all the files had.
pub fn merge(
    files: Vec<TraceFile>,
    format: Option<LogFormat>,
    mut columns: Columns,
    mut on_line: impl FnMut(&str, u64, Line),
) -> Result<Columns> {
    let start = |file| Reader::start(file, format, columns.clone());
    let mut readers = files.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let mut turns: BinaryHeap<_> = (0..readers.len()).map(|at| Reverse((0, at))).collect();
    while let Some(Reverse((_, at))) = turns.pop() {
        let (reader, until) =
            (&mut readers[at], turns.peek().map_or(Micros::MAX, |Reverse((time, _))| *time));
        while let Some((_, number, line)) = reader.lines.pop_if(|(time, ..)| *time <= until) {
            on_line(&reader.name, number, line);
        }
        match reader.next_time() {
            Some(time) => turns.push(Reverse((time, at))),
            None => columns.merge(reader.finish()?),
        }
    }
    Ok(columns)
}

struct Reader {
    name: String,
    chunks: Receiver<Chunk>,
    thread: Option<JoinHandle<Result<Columns>>>,
    /// The rest of the current chunk, last line first. Each has the earliest time from there to the chunk's
    /// end, so that one stray time does not hold back the lines behind it.
    lines: Vec<(Micros, u64, Line)>,
}

impl Reader {
    fn start(
        TraceFile { name, input }: TraceFile,
        format: Option<LogFormat>,
        columns: Columns,
    ) -> Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(2);
        let thread = thread::Builder::new().spawn(move || read(input, format, columns, &sender))?;
        Ok(Self { name, chunks, thread: Some(thread), lines: Vec::new() })
    }

    /// Returns `None` at the end of the file.
    fn next_time(&mut self) -> Option<Micros> {
        while self.lines.is_empty() {
            let mut earliest = None::<Micros>;
            for (number, line) in self.chunks.recv().ok()?.into_iter().rev() {
                if let Line::Call(Arrival { at, .. }) = line {
                    earliest = Some(earliest.map_or(at, |earliest| earliest.min(at)));
                }
                self.lines.push((earliest.unwrap_or(0), number, line));
            }
        }
        self.lines.last().map(|(time, ..)| *time)
    }

    fn finish(&mut self) -> Result<Columns> {
        let thread = self.thread.take().context("a file has ended twice")?;
        thread
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
            .with_context(|| self.name.clone())
    }
}

fn read(
    input: impl Read,
    format: Option<LogFormat>,
    mut columns: Columns,
    chunks: &SyncSender<Chunk>,
) -> Result<Columns> {
    let mut input = BufReader::new(input);
    let input: Box<dyn Read> = match input.fill_buf()?.starts_with(&GZIP) {
        true => Box::new(MultiGzDecoder::new(input)),
        false => Box::new(input),
    };
    let (mut chunk, mut bytes) = (Chunk::new(), 0);
    let (mut has_row, mut unreadable) = (false, 0);
    let outcome =
        read_rows(input, format, &columns.wanted(), columns.header_check(), |number, row| {
            let line = match row {
                Row::Cells(cells) if !columns.picks(cells) => Line::LeftOut,
                Row::Cells(cells) => {
                    columns.check_picked(cells)?;
                    columns.read(cells).map_or_else(Line::Unreadable, Line::Call)
                }
                Row::Message => Line::Message,
                Row::Unreadable(cause) => Line::Unreadable(cause),
            };
            match &line {
                Line::Call(arrival) => (has_row, bytes) = (true, bytes + arrival.bytes()),
                Line::LeftOut => has_row = true,
                Line::Message => {}
                Line::Unreadable(_) => unreadable += 1,
            }
            ensure!(
                has_row || unreadable <= MAX_PREAMBLE_LINES,
                "none of its first rows can be read"
            );
            chunk.push((number, line));
            if chunk.len() == CHUNK || bytes >= CHUNK_BYTES {
                bytes = 0;
                let full = mem::replace(&mut chunk, Chunk::with_capacity(CHUNK));
                chunks.send(full).map_err(|_| anyhow!("another file has failed"))?;
            }
            Ok(())
        });
    chunks.send(chunk).ok();
    outcome.map(|()| columns)
}
