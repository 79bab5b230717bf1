//! The listeners' TLS: handshakes, refused certificates and reloads.

use std::{io, sync::Arc, time::Duration};

use anyhow::Result;
use arc_swap::ArcSwap;
use metrics::counter;
use rustls::{
    CertificateError::ApplicationVerificationFailure,
    Error::{AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented},
    ServerConfig,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::{reload::result, watch::FileWatcher};
use crate::{
    limiter::Shared,
    net::Stream,
    telemetry::{LogCap, Refused},
    tls::{self, PeerNames, ServerTls},
};

/// How long a refused client has to read why, and how much it may send meanwhile.
const LINGER: Duration = Duration::from_secs(1);
const LINGER_BYTES: u64 = 64 << 10;

/// The TLS configuration, as last loaded from its files.
pub struct Certificates {
    configs: ArcSwap<Configs>,
    shared: Arc<Shared>,
    log_cap: LogCap,
}

struct Configs {
    grpc: Arc<ServerConfig>,
    http: Arc<ServerConfig>,
}

impl Configs {
    fn load(settings: &ServerTls) -> Result<Arc<Self>> {
        let config = settings.load()?;
        let speaking = |protocol: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.to_vec()];
            Arc::new(config)
        };
        Ok(Arc::new(Self { grpc: speaking(b"h2"), http: speaking(b"http/1.1") }))
    }
}

impl Certificates {
    pub fn follow(settings: ServerTls, shared: Arc<Shared>) -> Result<Arc<Self>> {
        let files = settings.files();
        let mut watch = FileWatcher::new(move || files.clone())?;
        let configs = Configs::load(&settings)?.into();
        let certificates = Arc::new(Self { configs, shared, log_cap: LogCap::default() });
        let current = certificates.clone();
        tokio::spawn(async move {
            loop {
                let settings = settings.clone();
                let loaded = watch
                    .next(move || Configs::load(&settings))
                    .await
                    .map(|new| current.configs.store(new));
                match &loaded {
                    Ok(()) => tracing::info!("the certificates are reloaded"),
                    Err(error) => tracing::error!(
                        error = format!("{error:#}"),
                        "the certificates are not reloaded"
                    ),
                }
                let count =
                    || counter!("penstock_tls_reloads_total", "result" => result(loaded.is_ok()));
                current.shared.metrics.with(count).increment(1);
            }
        });
        Ok(certificates)
    }

    /// Returns the secured stream, and the names in the client's certificate if it has shown one.
    pub async fn accept(
        &self,
        stream: Box<dyn Stream>,
        is_grpc: bool,
    ) -> io::Result<(Box<dyn Stream>, PeerNames)> {
        let configs = self.configs.load_full();
        let config = if is_grpc { &configs.grpc } else { &configs.http };
        let (error, mut stream) =
            match TlsAcceptor::from(config.clone()).accept(stream).into_fallible().await {
                Ok(secured) => {
                    let leaf = secured.get_ref().1.peer_certificates().and_then(<[_]>::first);
                    let names = leaf.map(PeerNames::of).unwrap_or_default();
                    return Ok((Box::new(secured), names));
                }
                Err(failed) => failed,
            };
        if self.count_refusal(&error) {
            // Under TLS 1.3 the client is already sending. Closing now would reset the connection, and lose the alert.
            stream.shutdown().await.ok();
            timeout(LINGER, copy(&mut stream.take(LINGER_BYTES), &mut sink())).await.ok();
        }
        Err(error)
    }

    /// Counts and logs a failed handshake, since Envoy lets requests through when it cannot connect. Anyone can
    /// cause one, so it does not make the replica unready. Returns false if the client has only gone away.
    fn count_refusal(&self, error: &io::Error) -> bool {
        let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref()) else {
            return false;
        };
        let (refused, message) = match cause {
            InvalidCertificate(_) | NoCertificatesPresented => {
                (Refused::Certificate, "a caller's certificate is refused")
            }
            _ => (Refused::Handshake, "a caller's TLS handshake has failed"),
        };
        self.shared.metrics.refused(refused);
        if let Some(suppressed) = self.log_cap.admit(1, self.shared.clock.now()) {
            let error = match cause {
                InvalidCertificate(ApplicationVerificationFailure) => {
                    "none of its names is in --tls-client-san".into()
                }
                cause => cause.to_string(),
            };
            let remedy = match cause {
                AlertReceived(_) => Some("the caller does not accept this server's certificate"),
                InvalidMessage(_) => Some("the caller must use TLS"),
                _ => error.contains(tls::VERSION_1.0).then_some(tls::VERSION_1.1),
            };
            tracing::warn!(error, remedy, suppressed, "{message}");
        }
        true
    }
}
