//! Logs in to whichever of a connection string's hosts takes writes.

use std::{net::IpAddr, time::Duration};

use anyhow::{Result, anyhow};
use indexmap::IndexSet;
use tokio::{
    net::lookup_host,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::{
    errors::{self, Diagnosis, Silence},
    settings::{Host, PostgresSettings},
};
use crate::tls::read_secret;

const PROMOTION_POLL: Duration = Duration::from_millis(500);

/// One way to reach a server.
#[derive(Clone, Copy)]
struct Way {
    /// The position of its host in the connection string.
    host: usize,
    /// `None` stands for a Unix socket.
    address: Option<IpAddr>,
    mode: SslMode,
}

pub struct Session {
    pub client: Client,
    /// The position of its host in the connection string.
    pub host: usize,
    /// The error that made `sslmode=prefer` go on without TLS.
    pub why_no_tls: Option<anyhow::Error>,
    _driver: AbortOnDropHandle<()>,
}

/// Tries each address of each host, starting at `first_host` and going round. Each try has the string's
/// `connect_timeout`, or else `usual_timeout`.
pub async fn log_in(
    settings: &PostgresSettings,
    first_host: usize,
    usual_timeout: Duration,
) -> Result<Session> {
    let hosts = &settings.url.hosts;
    let limit = settings.url.config.get_connect_timeout().copied().unwrap_or(usual_timeout);
    let (mut failures, mut standbys) = (Vec::new(), Vec::new());
    for host in (0..hosts.len()).map(|turn| (first_host + turn) % hosts.len()) {
        let addresses = within(limit, addresses_of(&hosts[host])).await.unwrap_or_else(|error| {
            failures.push((host, error));
            Vec::new()
        });
        for address in addresses {
            let modes = if address.is_some() {
                settings.url.encryption.attempts
            } else {
                &[SslMode::Disable]
            };
            for (earlier_tries, &mode) in modes.iter().enumerate() {
                let way = Way { host, address, mode };
                let outcome = tokio::select! {
                    outcome = within(limit, attempt(settings, way)) => outcome,
                    promoted = await_promotion(settings, &standbys, usual_timeout) => return Ok(promoted),
                };
                let error = match outcome {
                    Ok(session) if earlier_tries > 0 && mode == SslMode::Disable => {
                        return Ok(Session {
                            why_no_tls: failures.pop().map(|(_, error)| error),
                            ..session
                        });
                    }
                    Ok(session) => return Ok(session),
                    Err(error) => error,
                };
                let remedy = errors::remedy(&error);
                // libpq has more algorithms, so going on without TLS would expose what it encrypts.
                let needs_tls = errors::is_algorithm_mismatch(&error);
                failures.push((host, error));
                match remedy {
                    Some(errors::PRIMARY) => standbys.push(way),
                    // The server may take the other mode.
                    Some(_) if !needs_tls => continue,
                    _ => {}
                }
                break;
            }
        }
    }
    Err(summarize(hosts, failures))
}

/// Goes on trying the standbys, so that a long `connect_timeout` at a dead primary does not delay a failover.
async fn await_promotion(
    settings: &PostgresSettings,
    standbys: &[Way],
    limit: Duration,
) -> Session {
    for &standby in standbys.iter().cycle() {
        sleep(PROMOTION_POLL).await;
        if let Ok(session) = within(limit, attempt(settings, standby)).await {
            return session;
        }
    }
    std::future::pending().await
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work).await.map_err(|_| Silence)?
}

/// `None` stands for a Unix socket.
async fn addresses_of(host: &Host) -> Result<Vec<Option<IpAddr>>> {
    if host.is_socket() || host.address.is_some() {
        return Ok(vec![host.address]);
    }
    Ok(lookup_host((&*host.name, host.port)).await?.map(|found| Some(found.ip())).collect())
}

async fn attempt(settings: &PostgresSettings, way: Way) -> Result<Session> {
    let own = settings.clone();
    let (config, tls) = spawn_blocking(move || configure(&own, way)).await??;
    let (client, driver) = match tls {
        Some(tls) => spawn_driver(config.connect(tls).await?),
        None => spawn_driver(config.connect(NoTls).await?),
    };
    let answer = client.simple_query("SHOW transaction_read_only").await?;
    let says_on =
        |message: &_| matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some("on"));
    errors::check_writable(answer.iter().any(says_on))?;
    Ok(Session { client, host: way.host, why_no_tls: None, _driver: driver })
}

/// Reads the files again for each attempt, so that a rotated password or certificate takes effect.
fn configure(
    settings: &PostgresSettings,
    Way { host, address, mode }: Way,
) -> Result<(Config, Option<MakeRustlsConnect>)> {
    let (url, encryption) = (&settings.url, &settings.url.encryption);
    let (host, mut config) = (&url.hosts[host], url.config.clone());
    config.port(host.port).ssl_mode(mode);
    match address {
        // With an address, the host is only the name that the certificate must have.
        Some(address) => {
            config.hostaddr(address).host(encryption.tls.server_name.as_ref().unwrap_or(&host.name))
        }
        None => config.host_path(&host.name),
    };
    let password = match &settings.password_file {
        Some(file) => Some(read_secret(file)?),
        None => url.stored_password(host)?,
    };
    if let Some(password) = password {
        config.password(password);
    }
    if mode == SslMode::Disable {
        return Ok((config, None));
    }
    let mut tls = encryption.tls.load()?;
    tls.enable_sni = encryption.sends_name;
    tls.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok((config, Some(MakeRustlsConnect::new(tls))))
}

fn spawn_driver(
    (client, driver): (Client, impl Future + Send + 'static),
) -> (Client, AbortOnDropHandle<()>) {
    (client, AbortOnDropHandle::new(tokio::spawn(async { drop(driver.await) })))
}

/// Joins the errors of all attempts, each of which comes with the position of its host.
fn summarize(hosts: &[Host], mut failures: Vec<(usize, anyhow::Error)>) -> anyhow::Error {
    if failures.len() < 2 {
        return failures
            .pop()
            .map_or_else(|| anyhow!("the host has no address"), |(_, error)| error);
    }
    failures.sort_by_key(|(host, _)| *host);
    let describe =
        |(host, error): &(usize, _)| format!("{}: {}", hosts[*host], errors::describe(error));
    let causes: IndexSet<_> = failures.iter().map(describe).collect();
    let remedies: Vec<_> = failures.iter().map(|(_, error)| errors::remedy(error)).collect();
    // A standby beside a host that is away is what a failover looks like, so a retry may fix that.
    let refusal = remedies.iter().flatten().find(|remedy| **remedy != errors::PRIMARY).copied();
    let remedy = refusal.or((!remedies.contains(&None)).then_some(errors::PRIMARY));
    Diagnosis { cause: Vec::from_iter(causes).join("; "), remedy }.into()
}
