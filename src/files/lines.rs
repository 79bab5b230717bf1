//! Reads a stream line by line, in UTF-8 or UTF-16 and with any line endings.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};

use super::SizeLimit;

/// Converts the input to UTF-8, and its line endings to `\n`.
pub fn decoded(input: impl Read) -> impl BufRead {
    let input = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    BufReader::with_capacity(1 << 16, UnixLineEnds { input, after_cr: false })
}

/// Appends one line to `text`. Returns false at the end of the input.
pub fn read_line(input: &mut impl BufRead, text: &mut Vec<u8>, limit: SizeLimit) -> Result<bool> {
    let length = input.take(limit.bytes + 1).read_until(b'\n', text)?;
    ensure!(length as u64 <= limit.bytes || text.ends_with(b"\n"), "{limit}");
    Ok(length > 0)
}

/// Calls `on_line` with the number and the trimmed text of each line that is not blank.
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
