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
    /// Under `--shadow`, every key except that of the overrides is separate from the live replicas' keys.
    pub is_shadow: bool,
    pub timeout: Duration,
    /// If set, this clock is used in place of Redis's.
    pub clock: Option<Clock>,
}

impl RedisSettings {
    pub(super) fn own_prefix(&self) -> String {
        format!("{}{}", self.key_prefix, if self.is_shadow { ":shadow" } else { "" })
    }

    /// Checks that the password and TLS files can be read. Redis may come up later, but a bad file is fatal.
    pub(super) fn check_files(&self) -> anyhow::Result<()> {
        self.password_file.as_deref().map(read_secret).transpose()?;
        self.url.tls.then(|| self.tls.load()).transpose().map(drop)
    }
}
