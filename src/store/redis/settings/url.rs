//! Parses the URL of a Redis deployment.

use std::{fmt, path::PathBuf, str::FromStr};

use percent_encoding::percent_decode_str;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Address {
    /// Reads `HOST`, `HOST:PORT` or `[V6]:PORT`.
    pub fn parse(text: &str, usual_port: u16) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, usual_port),
        };
        let host = host.trim_matches(['[', ']']);
        let is_plain = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:%".contains(c));
        (is_plain && !host.is_empty()).then(|| Self::Tcp { host: host.to_owned(), port })
    }

    /// Returns the address of a peer that this node has named. An empty host means this node's own host.
    pub fn peer(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp { host: own_host, .. } if host.is_empty() => {
                Self::Tcp { host: own_host.clone(), port }
            }
            _ => Self::Tcp { host: host.to_owned(), port },
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Login {
    pub user: Option<String>,
    pub password: Option<String>,
}

#[derive(Clone, PartialEq)]
pub enum Layout {
    Single,
    Proxy,
    Cluster,
    Sentinel { name: String, login: Login },
}

impl Layout {
    pub fn is_one_address(&self) -> bool {
        matches!(self, Self::Single | Self::Proxy)
    }
}

/// A parsed URL. It is displayed without its login, which may hold a password.
#[derive(Clone)]
pub struct RedisUrl {
    pub layout: Layout,
    /// The server, some of the cluster's nodes, or the sentinels.
    pub seeds: Vec<Address>,
    pub tls: bool,
    pub login: Login,
    pub database: u32,
}

impl FromStr for RedisUrl {
    /// No error quotes the URL, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SCHEMES: &str = "expected a URL that starts with redis://, rediss://, redis+unix://, \
                               redis+proxy://, redis+cluster:// or redis+sentinel://";
        let (scheme, rest) = text.trim().split_once("://").ok_or(SCHEMES)?;
        let scheme = scheme.to_ascii_lowercase();
        let (family, form) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (layout, usual_port, database) = match (family, form) {
            ("redis" | "rediss", "") => (Layout::Single, 6379, path),
            ("redis", "unix") if hosts.is_empty() && !path.is_empty() => (Layout::Single, 0, ""),
            ("redis", "unix") => return Err("a socket's URL is redis+unix:///PATH"),
            ("redis" | "rediss", "proxy") => (Layout::Proxy, 6379, path),
            ("redis" | "rediss", "cluster") => (Layout::Cluster, 6379, path),
            ("redis" | "rediss", "sentinel") => {
                let (name, database) = path.split_once('/').unwrap_or((path, ""));
                let name = decode(name)?.ok_or("a Sentinel URL ends with the primary's /NAME")?;
                (Layout::Sentinel { name, login: Login::default() }, 26379, database)
            }
            _ => return Err(SCHEMES),
        };
        let seeds = match form {
            "unix" => vec![Address::Unix(format!("/{}", decode(path)?.unwrap_or_default()).into())],
            _ => (hosts.split(',').map(|host| Address::parse(host.trim(), usual_port)))
                .collect::<Option<_>>()
                .ok_or("expected HOST[:PORT]; in a password, write / ? % as %2F %3F %25")?,
        };
        let login = Login { user: decode(user)?, password: decode(password)? };
        let database = read_database(database)?;
        let mut url = Self { layout, seeds, tls: family == "rediss", login, database };
        query.split('&').filter(|pair| !pair.is_empty()).try_for_each(|pair| url.set(pair))?;
        match url.layout {
            Layout::Single | Layout::Proxy if url.seeds.len() > 1 => {
                Err("several addresses need redis+cluster:// or redis+sentinel://")
            }
            Layout::Cluster if url.database > 0 => Err("a cluster has only database 0"),
            _ => Ok(url),
        }
    }
}

impl RedisUrl {
    fn set(&mut self, pair: &str) -> Result<(), &'static str> {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        match (name, &mut self.layout) {
            ("db", _) => self.database = read_database(value)?,
            ("user", _) => self.login.user = decode(value)?,
            ("pass", _) => self.login.password = decode(value)?,
            ("sentinel_user", Layout::Sentinel { login, .. }) => login.user = decode(value)?,
            ("sentinel_pass", Layout::Sentinel { login, .. }) => login.password = decode(value)?,
            _ => return Err("after ? a URL takes db, user, pass, sentinel_user and sentinel_pass"),
        }
        Ok(())
    }
}

fn read_database(text: &str) -> Result<u32, &'static str> {
    if text.is_empty() { Ok(0) } else { text.parse().map_err(|_| "the database must be a number") }
}

/// Decodes percent escapes. Returns `None` for empty text.
fn decode(text: &str) -> Result<Option<String>, &'static str> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| "a % escape is not UTF-8")?;
    Ok((!text.is_empty()).then(|| text.into_owned()))
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seeds = self.seeds.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
        match &self.layout {
            Layout::Single => write!(f, "Redis at {seeds}"),
            Layout::Proxy => write!(f, "Redis behind a proxy at {seeds}"),
            Layout::Cluster => write!(f, "Redis Cluster at {seeds}"),
            Layout::Sentinel { name, .. } => write!(f, "Redis {name} through Sentinel at {seeds}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        for (text, shown, tls, database) in [
            ("redis://ada:p%2Fw@d@h", "Redis at h:6379", false, 0),
            ("REDISS://ada:p%2Fw@d@[::1]:7/3", "Redis at [::1]:7", true, 3),
            ("redis+unix:///run/r.sock?db=2&user=ada&pass=p/w@d", "Redis at /run/r.sock", false, 2),
            ("rediss+proxy://ada:p%2Fw@d@h:7", "Redis behind a proxy at h:7", true, 0),
            ("rediss+cluster://ada:p%2Fw@d@a:1,b/", "Redis Cluster at a:1,b:6379", true, 0),
            (
                "redis+sentinel://ada:p%2Fw@d@a/m/1?sentinel_pass=s",
                "Redis m through Sentinel at a:26379",
                false,
                1,
            ),
        ] {
            let url: RedisUrl = text.parse().unwrap();
            assert_eq!((&*url.to_string(), url.tls, url.database), (shown, tls, database));
            assert!(
                url.login == Login { user: Some("ada".into()), password: Some("p/w@d".into()) }
            );
        }
    }

    #[test]
    fn an_unclear_url_is_refused() {
        for text in [
            "h:6379",
            "http://h",
            "redis://",
            "redis://a,b",
            "redis://:p/w@h",
            "redis://h?timeout=1",
            "redis+unix://r.sock",
            "redis+cluster://h/1",
            "redis+sentinel://h",
        ] {
            assert!(text.parse::<RedisUrl>().is_err(), "{text}");
        }
    }
}
