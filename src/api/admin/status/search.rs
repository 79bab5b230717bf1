//! Narrows a list to the rows that an operator looks for.

use serde::Serialize;
use tonic::Status;

const MAX_SEARCH_BYTES: usize = 1_024;
pub const ROWS: usize = 100;

/// The first rows that match.
#[derive(Serialize)]
pub struct Listed<T> {
    pub total: usize,
    pub rows: Vec<T>,
}

/// Words that a row must all have, in any letter case.
pub struct Search(Vec<String>);

impl Search {
    pub fn from_query(query: &str) -> Result<Self, Status> {
        let mut parameters = url::form_urlencoded::parse(query.as_bytes());
        let text = parameters.find(|(key, _)| key == "search").unwrap_or_default().1;
        if text.len() > MAX_SEARCH_BYTES {
            return Err(Status::invalid_argument(format!(
                "`search` has at most {MAX_SEARCH_BYTES} bytes"
            )));
        }
        Ok(Self(text.split_whitespace().map(plain).collect()))
    }

    pub fn matches<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let text = plain(&texts.into_iter().collect::<Vec<_>>().join(" "));
        self.0.iter().all(|word| text.contains(word))
    }
}

/// A value is found with or without its escapes.
fn plain(text: &str) -> String {
    text.to_lowercase().replace('\\', "")
}

impl<T> Listed<T> {
    pub fn of(all: impl IntoIterator<Item = T>) -> Self {
        let mut all = all.into_iter().fuse();
        let rows: Vec<_> = all.by_ref().take(ROWS).collect();
        Self { total: rows.len() + all.count(), rows }
    }

    pub fn map<U>(self, describe: impl FnMut(T) -> U) -> Listed<U> {
        Listed { total: self.total, rows: self.rows.into_iter().map(describe).collect() }
    }
}
