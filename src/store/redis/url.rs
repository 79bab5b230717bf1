//! Where Redis is.

use std::{fmt, str::FromStr};

use redis::{ConnectionInfo, IntoConnectionInfo};

/// Shows as its address alone: the URL may hold a password.
#[derive(Clone)]
pub struct RedisUrl {
    pub(super) info: ConnectionInfo,
}

impl FromStr for RedisUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let info = text.into_connection_info().map_err(
            |_| "expected redis://[USER:PASSWORD@]HOST[:PORT][/DB] or redis+unix:///PATH",
        )?;
        Ok(Self { info })
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.addr().fmt(f)
    }
}
