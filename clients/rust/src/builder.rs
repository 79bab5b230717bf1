//! A client's settings.

use std::time::Duration;

use tonic::{
    metadata::AsciiMetadataValue,
    transport::{ClientTlsConfig, Endpoint},
};

use crate::{
    Client, Error, RetryBudget, replicas::Replicas, retry_budget::Retries, settles::Settles,
};

const KEEPALIVE: Duration = Duration::from_secs(10);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(2);

/// What a check answers when Penstock does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenAway {
    /// Allowed. It is charged only if the check has reached Penstock.
    Open,
    /// Denied.
    Closed,
}

/// Made by [`Client::builder`].
#[derive(Debug)]
#[must_use]
pub struct Builder {
    addresses: Vec<String>,
    when_away: WhenAway,
    timeout: Duration,
    settle_timeout: Duration,
    tls: Option<ClientTlsConfig>,
    /// `Some(None)` if the token cannot be sent in a header.
    authorization: Option<Option<AsciiMetadataValue>>,
    retry_budget: RetryBudget,
}

impl Client {
    /// Each address is the `HOST:PORT` of a replica's gRPC listener, or of a balancer.
    pub fn builder(
        addresses: impl IntoIterator<Item = impl Into<String>>,
        when_away: WhenAway,
    ) -> Builder {
        Builder {
            addresses: addresses.into_iter().map(Into::into).collect(),
            when_away,
            timeout: Duration::from_millis(500),
            settle_timeout: Duration::from_secs(30),
            tls: None,
            authorization: None,
            retry_budget: RetryBudget::default(),
        }
    }
}

impl Builder {
    /// The deadline of each attempt. Default 500 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a settle is repeated before it is given up. Default 30 s.
    pub fn settle_timeout(self, settle_timeout: Duration) -> Self {
        Self { settle_timeout, ..self }
    }

    /// Without it, calls travel in plain text.
    pub fn tls(self, tls: ClientTlsConfig) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// A token of the server's callers file, which is sent with every call.
    pub fn token(self, token: impl AsRef<str>) -> Self {
        let header = format!("Bearer {}", token.as_ref().trim());
        let mut header = header.parse::<AsciiMetadataValue>().ok();
        // This also keeps it out of `Debug`.
        header.iter_mut().for_each(|header| header.set_sensitive(true));
        Self { authorization: Some(header), ..self }
    }

    /// One budget serves the client and all its clones.
    pub fn retry_budget(self, retry_budget: RetryBudget) -> Self {
        Self { retry_budget, ..self }
    }

    /// Needs a tokio runtime. It connects at the first call, so Penstock need not be up.
    pub fn build(self) -> Result<Client, Error> {
        if self.addresses.is_empty() {
            return Err(Error::Settings("a client needs an address".to_owned()));
        }
        if self.timeout.is_zero() || self.settle_timeout.is_zero() {
            return Err(Error::Settings("a timeout must be above 0".to_owned()));
        }
        let unusable = || Error::Settings("a token must be one line of text".to_owned());
        let authorization = self.authorization.clone().map(|own| own.ok_or_else(unusable));
        let connect =
            |address: &String| Ok((address.clone(), self.endpoint(address)?.connect_lazy()));
        let channels = self.addresses.iter().map(connect).collect::<Result<_, Error>>()?;
        Ok(Client::new(
            Replicas::new(
                channels,
                self.timeout,
                authorization.transpose()?,
                Retries::new(self.retry_budget),
            ),
            Settles::new(self.settle_timeout),
            self.when_away,
        ))
    }

    fn endpoint(&self, address: &str) -> Result<Endpoint, Error> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).ok();
        let endpoint = (endpoint
            .filter(|own| own.uri().port().is_some() && !address.contains('/')))
        .ok_or_else(|| Error::Settings(format!("{address:?} is not HOST:PORT")))?
        .connect_timeout(self.timeout)
        // Or a connection to a host that has vanished would be kept for many minutes.
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT);
        let Some(tls) = self.tls.clone() else { return Ok(endpoint) };
        endpoint
            .tls_config(tls)
            .map_err(|error| Error::Settings(format!("the TLS settings cannot be used: {error:?}")))
    }
}
