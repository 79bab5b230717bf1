//! What a connection string means: which hosts to try, and how to log in to them.

use std::{fmt, net::IpAddr, path::PathBuf};

use anyhow::{Context, Result, ensure};
use tokio_postgres::Config;

use super::{
    encryption::Encryption,
    parameters::{self, Environment, Parameters},
    password_file,
};
use crate::tls::{ClientTls, read_secret};

const MOST_HOSTS: usize = 32;
const USUAL_SOCKETS: &str = if cfg!(target_os = "linux") { "/var/run/postgresql" } else { "/tmp" };

/// Parameters that change nothing for Penstock. It always speaks UTF-8, and never Kerberos.
const WITHOUT_EFFECT: [&str; 6] =
    ["client_encoding", "gssdelegation", "gsslib", "krbsrvname", "sslcompression", "sslpassword"];

/// Parameters for which Penstock can honour only these values.
const CHOICES: [(&str, &[&str]); 3] = [
    ("gssencmode", &["disable", "prefer"]),
    ("sslcertmode", &["allow"]),
    // Whichever is given, only a server that takes writes will do.
    ("target_session_attrs", &["any", "read-write", "primary", "prefer-standby"]),
];

#[derive(Clone)]
pub struct ConnectionString {
    pub(in crate::store::postgres) hosts: Vec<Host>,
    /// The driver's settings, without the hosts and TLS.
    pub(in crate::store::postgres) config: Config,
    pub(in crate::store::postgres) encryption: Encryption,
    passfile: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Host {
    /// A name that starts with a slash is the directory of a Unix socket.
    pub name: String,
    /// If set, the name is not looked up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl ConnectionString {
    pub fn is_meant_by(text: &str) -> bool {
        parameters::is_url(text) || Self::is_pairs(text)
    }

    /// Whether the text is in the form `host=db user=penstock`, which has spaces.
    pub fn is_pairs(text: &str) -> bool {
        parameters::is_pairs(text)
    }

    pub fn has_parameter(name: &str) -> bool {
        parameters::is_known(name)
    }

    /// `flags` are the store's TLS flags. No error quotes the text, which may hold a password.
    pub fn read(text: &str, flags: ClientTls, environment: Environment) -> Result<Self> {
        let mut given = Parameters::gather(text, environment)?;
        WITHOUT_EFFECT.iter().for_each(|key| drop(given.take(key)));
        for (key, choices) in CHOICES {
            let is_honoured = given.take(key).is_none_or(|value| choices.contains(&&*value));
            ensure!(is_honoured, "Penstock can only use a {key} of {}", choices.join(" or "));
        }
        if let Some(count) = given.take("keepalives_count") {
            given.add_default("keepalives_retries", count);
        }
        let name = given.take("fallback_application_name").unwrap_or_else(|| "penstock".into());
        given.add_default("application_name", name);
        let in_home = || environment("HOME").map(|home| PathBuf::from(home).join(".pgpass"));
        let passfile = given.take("passfile").map(PathBuf::from).or_else(in_home);
        let hosts = read_hosts(&mut given)?;
        let encryption = Encryption::read(&mut given, flags, environment)?;
        let mut config = given.into_config()?;
        let user = match config.get_user() {
            Some(user) => user.to_owned(),
            None => whoami::username().ok().context("name the user, as in postgres://USER@HOST")?,
        };
        let database = config.get_dbname().unwrap_or(&user).to_owned();
        config.user(user).dbname(database);
        Ok(Self { hosts, config, encryption, passfile })
    }

    fn user(&self) -> &str {
        self.config.get_user().unwrap_or_default()
    }

    fn database(&self) -> &str {
        self.config.get_dbname().unwrap_or_default()
    }

    /// Looks in libpq's password file, unless the string or `PGPASSWORD` has given a password.
    pub(in crate::store::postgres) fn stored_password(
        &self,
        host: &Host,
    ) -> Result<Option<String>> {
        let is_needed = self.config.get_password().is_none();
        let Some(file) = self.passfile.as_ref().filter(|file| is_needed && file.is_file()) else {
            return Ok(None);
        };
        let name = if host.name == USUAL_SOCKETS { "localhost" } else { &host.name };
        let wanted = [name, &host.port.to_string(), self.database(), self.user()];
        Ok(password_file::find(&read_secret(file)?, wanted))
    }
}

fn read_hosts(given: &mut Parameters) -> Result<Vec<Host>> {
    let mut list = |key| -> Vec<String> {
        given.take(key).iter().flat_map(|list| list.split(',')).map(str::to_owned).collect()
    };
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    ensure!(count <= MOST_HOSTS, "give at most {MOST_HOSTS} hosts");
    ensure!(
        [0, count].contains(&names.len()) && [0, count].contains(&addresses.len()),
        "give as many of hostaddr as of host"
    );
    ensure!([0, 1, count].contains(&ports.len()), "give one port, or one for each host");
    let item = |list: &[String], at: usize| list.get(at).filter(|item| !item.is_empty()).cloned();
    let host = |at| {
        let address = item(&addresses, at);
        let port = item(&ports, if ports.len() == 1 { 0 } else { at });
        Ok(Host {
            name: item(&names, at).or(address.clone()).unwrap_or_else(|| USUAL_SOCKETS.into()),
            address: address.map(|text| text.parse()).transpose().context("hostaddr")?,
            port: port.map_or(Ok(5432), |text| text.trim().parse()).context("port")?,
        })
    };
    (0..count).map(host).collect()
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.contains(':') && !self.is_socket() {
            true => write!(f, "[{}]:{}", self.name, self.port),
            false => write!(f, "{}:{}", self.name, self.port),
        }
    }
}

/// Shows a URL without the password.
impl fmt::Display for ConnectionString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "postgres://{}@{}/{}", self.user(), hosts.join(","), self.database())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<ConnectionString> {
        let environment = |name: &str| match name {
            "PGPORT" => Some("7000".to_owned()),
            "PGUSER" => Some("ann".to_owned()),
            _ => None,
        };
        ConnectionString::read(text, ClientTls::default(), &environment)
    }

    #[test]
    fn a_string_is_shown_without_its_password() {
        for (text, shown, password) in [
            ("PostgreSQL://u:p%40ss@db:1/bills?sslmode=Require", "u@db:1/bills", "p@ss"),
            ("postgres://u:p?s#s@db/bills", "u@db:7000/bills", "p?s#s"),
            ("postgres://u:p@ss@db/bills", "u@db:7000/bills", "p@ss"),
            ("postgres://u@%2Frun%2Fpostgresql:6432", "u@/run/postgresql:6432/u", ""),
            ("postgres://[::1]?password=a+b%26", "ann@[::1]:7000/ann", "a+b&"),
            ("postgres://a,[::1]:2/d?user=u@corp", "u@corp@a:5432,[::1]:2/d", ""),
            ("postgres://a:1/d?host=b&dbname=e", "ann@b:1/e", ""),
            (r"host = a,b password='it\'s \\ x=y' dbname=", "ann@a:7000,b:7000/ann", r"it's \ x=y"),
        ] {
            let read = read(text).unwrap();
            assert_eq!(read.to_string(), format!("postgres://{shown}"));
            assert_eq!(read.config.get_password().unwrap_or_default(), password.as_bytes());
        }
    }

    #[test]
    fn a_bad_string_is_refused_with_its_cause_and_none_of_its_password() {
        for (text, cause) in [
            ("postgres://u:12/sesame@db/bills", "percent-encoded"),
            ("postgres://db?password=open&sesame", "percent-encoded"),
            ("host=db password=open sesame", "single quotes"),
            ("host=db password=open sesame=1", "after the password"),
            ("host=db password='open sesame", "single quotes"),
            ("postgres://db?sslmode=sesame", "sslmode is"),
            ("postgres://db?pgbouncer=true", "`pgbouncer`"),
            ("postgres://db?channel_binding=sesame", "`channel_binding`"),
            ("postgres://db?target_session_attrs=standby", "primary"),
            ("postgres://db?gssencmode=require", "gssencmode"),
            ("host=a,b,c port=1,2", "one for each host"),
            ("service=nowhere", "PGSERVICEFILE"),
        ] {
            let error = format!("{:#}", read(text).err().unwrap());
            assert!(error.contains(cause) && !error.contains("sesame"), "{text}: {error}");
        }
    }
}
