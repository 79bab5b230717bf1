//! Reads files and pipes with a size limit, since a path could name a disk image or `/dev/zero`.

mod lines;

use std::{fmt, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};

pub use self::lines::{decoded, for_each_line, read_line};

/// The maximum size of an input. `Display` gives the error message for an input that is too large.
#[derive(Clone, Copy)]
pub struct SizeLimit {
    /// The input's name in the error message, such as "a policy file".
    pub what: &'static str,
    /// A whole number of KiB.
    pub bytes: u64,
}

impl fmt::Display for SizeLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes.is_multiple_of(1 << 20) {
            true => write!(f, "{} has at most {} MiB", self.what, self.bytes >> 20),
            false => write!(f, "{} has at most {} KiB", self.what, self.bytes >> 10),
        }
    }
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| path.display().to_string())
}

/// Reads a file with [`read_text_from`].
pub fn read_text(path: &Path, limit: SizeLimit) -> Result<String> {
    read_text_from(&path.display().to_string(), open(path)?, limit)
}

/// Reads UTF-8, or UTF-16 with a BOM, and strips any BOM. Errors never quote the input.
pub fn read_text_from(name: &str, input: impl Read, limit: SizeLimit) -> Result<String> {
    let bytes = read_bytes(name, input, limit)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER));
        bail!("{name}:{}: this line is not UTF-8: save the file as UTF-8", line.count() + 1);
    }
    Ok(text.into_owned())
}

/// Like [`read_text`], but replaces invalid bytes. It is for formats whose comments may be in any encoding.
pub fn read_text_lossy(path: &Path, limit: SizeLimit) -> Result<String> {
    let bytes = read_bytes(&path.display().to_string(), open(path)?, limit)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn read_bytes(name: &str, input: impl Read, limit: SizeLimit) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(limit.bytes + 1).read_to_end(&mut bytes).with_context(|| name.to_owned())?;
    ensure!(bytes.len() as u64 <= limit.bytes, "{name}: {limit}");
    Ok(bytes)
}
