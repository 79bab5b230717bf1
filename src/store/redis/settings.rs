//! How one Redis deployment is reached and used.

use std::{path::PathBuf, time::Duration};

use super::url::RedisUrl;
use crate::{
    time::Clock,
    tls::{ClientTls, read_secret},
};

#[derive(Clone)]
pub struct RedisSettings {
    pub url: RedisUrl,
    pub password_file: Option<PathBuf>,
    pub tls: ClientTls,
    pub key_prefix: String,
    pub timeout: Duration,
    /// Stands in for Redis's own.
    pub clock: Option<Clock>,
}

impl RedisSettings {
    /// Redis may come later, but a file that cannot be read is a mistake.
    pub(super) fn check_files(&self) -> anyhow::Result<()> {
        self.password_file.as_deref().map(read_secret).transpose()?;
        self.url.tls.then(|| self.tls.load()).transpose().map(drop)
    }
}
