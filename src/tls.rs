//! Credentials, read from files: TLS settings, passwords and tokens.

mod any_server;
mod names;
mod verifier;

use std::{
    path::{Path, PathBuf},
    slice,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, Result, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::{CryptoProvider, ring},
    pki_types::{
        CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, pem::PemObject,
    },
    server::WebPkiClientVerifier,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

pub use self::names::PeerNames;
use self::{
    any_server::AnyServer,
    verifier::{ClientVerifier, ServerVerifier},
};
use crate::files::{self, SizeLimit};

const SECRET_FILE: SizeLimit =
    SizeLimit { what: "a file of tokens or of a password", bytes: 256 << 10 };
/// A bundle of every public root takes under 1 MiB.
const PEM_FILE: SizeLimit = SizeLimit { what: "a PEM file", bytes: 4 << 20 };

/// The text in rustls's error for an X.509 version 1 certificate, and the advice to show for it.
pub const VERSION_1: (&str, &str) = (
    "UnsupportedCertVersion",
    "the peer's certificate is X.509 version 1: issue it again with a subjectAltName, which makes it version 3",
);

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// Reads a password or a token, without the BOM and line ending that editors add.
pub fn read_secret(file: &Path) -> Result<String> {
    Ok(files::read_text(file, SECRET_FILE)?.trim_end_matches(['\r', '\n']).to_owned())
}

#[derive(Clone)]
pub struct Identity {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl Identity {
    pub fn from_files(cert_file: Option<PathBuf>, key_file: Option<PathBuf>) -> Option<Self> {
        Some(Self { cert_file: cert_file?, key_file: key_file? })
    }

    fn load(&self) -> Result<Arc<SingleCertAndKey>> {
        let (cert_file, key_file) = (self.cert_file.display(), self.key_file.display());
        let pem = files::read_text_lossy(&self.key_file, PEM_FILE)?;
        // The underlying error is dropped because it may quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok();
        let key = key.with_context(|| format!("{key_file}: cannot read a PEM private key"))?;
        let unusable = || format!("{cert_file} and {key_file} are not a usable pair");
        let key = provider().key_provider.load_private_key(key).with_context(unusable)?;
        let pair = CertifiedKey::new(certificates(&self.cert_file)?, key);
        match pair.keys_match() {
            // rustls cannot parse a version 1 certificate, but the peer may accept it. A key that does not
            // match then fails in the handshake.
            Err(error) if error.to_string().contains(VERSION_1.0) => {}
            checked => checked.with_context(unusable)?,
        }
        Ok(Arc::new(pair.into()))
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with cc alone")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = files::read_text_lossy(file, PEM_FILE)?;
    let read = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let certificates = read.with_context(|| file.display().to_string())?;
    ensure!(!certificates.is_empty(), "{}: no PEM certificate", file.display());
    Ok(certificates)
}

fn revocation_lists(file: &Path) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let pem = files::read_text_lossy(file, PEM_FILE)?;
    let read: Result<Vec<_>, _> =
        CertificateRevocationListDer::pem_slice_iter(pem.as_bytes()).collect();
    let lists = read.with_context(|| file.display().to_string())?;
    ensure!(!lists.is_empty(), "{}: no PEM revocation list", file.display());
    Ok(lists)
}

fn roots(file: &Path) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(file)? {
        roots.add(certificate).with_context(|| file.display().to_string())?;
    }
    Ok(Arc::new(roots))
}

/// What a client checks in the server's certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Checks {
    /// Its issuer, and that the server's name is one of its `subjectAltName`s.
    #[default]
    Name,
    /// The same, but a certificate without a `subjectAltName` may have the name as its common name.
    NameOrCommonName,
    Issuer,
    Nothing,
}

#[derive(Clone, Default)]
pub struct ClientTls {
    /// If `None`, the system's root certificates are used.
    pub ca_file: Option<PathBuf>,
    pub identity: Option<Identity>,
    /// The name to verify the server's certificate against, instead of the host that was dialled.
    pub server_name: Option<String>,
    pub checks: Checks,
    /// A PEM file of certificate revocation lists.
    pub revocation_file: Option<PathBuf>,
    /// If `None`, TLS 1.2 and 1.3 are both offered.
    pub only_version: Option<&'static SupportedProtocolVersion>,
    pub http2: bool,
}

impl ClientTls {
    pub fn is_given(&self) -> bool {
        self.ca_file.is_some() || self.identity.is_some() || self.server_name.is_some()
    }

    pub fn load(&self) -> Result<ClientConfig> {
        let versions = self.only_version.as_ref().map_or(rustls::DEFAULT_VERSIONS, slice::from_ref);
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_protocol_versions(versions)?;
        let builder = builder.dangerous().with_custom_certificate_verifier(self.verifier()?);
        Ok(match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.load()?),
            None => builder.with_no_client_auth(),
        })
    }

    /// For a client that needs a configuration, but will make no TLS connection.
    pub fn trusting_nobody() -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions()?;
        Ok(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth())
    }

    fn verifier(&self) -> Result<Arc<dyn ServerCertVerifier>> {
        if self.checks == Checks::Nothing {
            return Ok(Arc::new(AnyServer(provider().signature_verification_algorithms)));
        }
        let roots = self.ca_file.as_deref().map_or_else(|| Ok(SYSTEM_ROOTS.clone()), roots)?;
        let revoked = self.revocation_file.as_deref().map(revocation_lists).transpose()?;
        let usual = WebPkiServerVerifier::builder_with_provider(roots, provider());
        let usual = usual.with_crls(revoked.unwrap_or_default()).build();
        let usual = match &self.revocation_file {
            Some(file) => {
                usual.with_context(|| format!("{}: expected a version 2 CRL", file.display()))?
            }
            None => usual?,
        };
        let trusted = self.ca_file.as_deref().map(certificates).transpose()?.unwrap_or_default();
        Ok(Arc::new(ServerVerifier { usual, trusted, checks: self.checks }))
    }

    /// Reads the files again for each connection, so that rotated certificates take effect.
    pub async fn connect(&self, host: &str, stream: TcpStream) -> Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(self.server_name.as_deref().unwrap_or(host).to_owned())?;
        let settings = self.clone();
        let mut config = tokio::task::spawn_blocking(move || settings.load()).await??;
        config.alpn_protocols.extend(self.http2.then(|| b"h2".to_vec()));
        Ok(TlsConnector::from(Arc::new(config)).connect(name, stream).await?)
    }
}

#[derive(Clone)]
pub struct ServerTls {
    pub identity: Identity,
    /// If set, clients must present a certificate signed by this CA.
    pub client_ca_file: Option<PathBuf>,
    /// If not empty, the client's certificate must have a name that matches one of these.
    pub client_names: Vec<String>,
}

impl ServerTls {
    pub fn files(&self) -> Vec<PathBuf> {
        let identity = [self.identity.cert_file.clone(), self.identity.key_file.clone()];
        identity.into_iter().chain(self.client_ca_file.clone()).collect()
    }

    /// The configuration names no application protocol.
    pub fn load(&self) -> Result<ServerConfig> {
        let verifier = match &self.client_ca_file {
            Some(file) => {
                let usual = WebPkiClientVerifier::builder_with_provider(roots(file)?, provider());
                Arc::new(ClientVerifier {
                    usual: usual.build()?,
                    trusted: certificates(file)?,
                    names: self.client_names.clone(),
                })
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider());
        let builder =
            builder.with_safe_default_protocol_versions()?.with_client_cert_verifier(verifier);
        Ok(builder.with_cert_resolver(self.identity.load()?))
    }
}
