//! The lines of a stream, whatever its encoding and line ends.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};

use super::SizeLimit;

/// As UTF-8, with every line ending in `\n`.
pub fn decoded(input: impl Read) -> impl BufRead {
    let input = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    BufReader::with_capacity(1 << 16, UnixLineEnds { input, after_cr: false })
}

/// Adds a line to `text`. False at the end.
pub fn read_line(input: &mut impl BufRead, text: &mut Vec<u8>, limit: SizeLimit) -> Result<bool> {
    let length = input.take(limit.bytes + 1).read_until(b'\n', text)?;
    ensure!(length as u64 <= limit.bytes || text.ends_with(b"\n"), "{limit}");
    Ok(length > 0)
}

/// Gives `on_line` each line that is not blank, trimmed, with its number.
pub fn for_each_line(
    mut input: impl BufRead,
    limit: SizeLimit,
    mut on_line: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let (mut line, mut number) = (Vec::new(), 0);
    while read_line(&mut input, &mut line, limit).with_context(|| format!("line {}", number + 1))? {
        number += 1;
        if !line.trim_ascii().is_empty() {
            on_line(number, line.trim_ascii())?;
        }
        line.clear();
    }
    Ok(())
}

struct UnixLineEnds<R> {
    input: R,
    after_cr: bool,
}

impl<R: Read> Read for UnixLineEnds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.input.read(buffer)?;
            if length == 0 || !self.after_cr && memchr::memchr(b'\r', &buffer[..length]).is_none() {
                return Ok(length);
            }
            let mut kept = 0;
            for index in 0..length {
                let byte = buffer[index];
                if !(self.after_cr && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_cr = byte == b'\r';
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}
