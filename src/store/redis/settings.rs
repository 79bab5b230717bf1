//! How one Redis deployment is reached and used.

pub mod url;

use std::{path::PathBuf, time::Duration};

use self::url::RedisUrl;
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
    /// Under `--shadow`, every key but that of the overrides is apart from those of live replicas.
    pub is_shadow: bool,
    pub timeout: Duration,
    /// Stands in for Redis's own.
    pub clock: Option<Clock>,
}

impl RedisSettings {
    pub(super) fn own_prefix(&self) -> String {
        format!("{}{}", self.key_prefix, if self.is_shadow { ":shadow" } else { "" })
    }

    /// Redis may come later, but a file that cannot be read is a mistake.
    pub(super) fn check_files(&self) -> anyhow::Result<()> {
        self.password_file.as_deref().map(read_secret).transpose()?;
        self.url.tls.then(|| self.tls.load()).transpose().map(drop)
    }
}
