//! Verifies a peer's certificate as rustls does, with two exceptions. A self-signed certificate that is
//! itself in the CA file is accepted, as in OpenSSL and Go. And [`Checks`] can relax the check of the
//! server's name.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use x509_cert::{
    Certificate,
    der::{
        Decode,
        oid::db::{rfc4519::COMMON_NAME, rfc5280::ID_CE_SUBJECT_ALT_NAME},
    },
};

use super::{Checks, PeerNames};

#[derive(Debug)]
pub struct ServerVerifier {
    pub usual: Arc<WebPkiServerVerifier>,
    /// The certificates in the CA file.
    pub trusted: Vec<CertificateDer<'static>>,
    pub checks: Checks,
}

#[derive(Debug)]
pub struct ClientVerifier {
    pub usual: Arc<dyn ClientCertVerifier>,
    /// The certificates in the CA file.
    pub trusted: Vec<CertificateDer<'static>>,
    /// If not empty, a name in the certificate must match one of these.
    pub names: Vec<String>,
}

/// Whether rustls refused the peer's certificate for being a CA, and that same certificate is in the CA file.
/// `openssl req -x509` marks self-signed certificates as CAs. rustls checks the validity dates before it
/// reports this error.
fn is_trusted_itself(error: &Error, leaf: &CertificateDer, trusted: &[CertificateDer]) -> bool {
    let Error::InvalidCertificate(CertificateError::Other(other)) = error else { return false };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        && trusted.iter().any(|certificate| certificate[..] == leaf[..])
}

macro_rules! usual_signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.usual.verify_tls12_signature(message, leaf, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.usual.verify_tls13_signature(message, leaf, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.usual.supported_verify_schemes()
        }
    };
}

impl ServerVerifier {
    fn accepts_other_name(&self, leaf: &CertificateDer, name: &ServerName) -> bool {
        match self.checks {
            Checks::Name => false,
            Checks::NameOrCommonName => has_only_common_name(leaf, &name.to_str()),
            Checks::Issuer | Checks::Nothing => true,
        }
    }
}

/// Whether the certificate has no `subjectAltName`, and a common name that matches the host.
fn has_only_common_name(leaf: &CertificateDer, host: &str) -> bool {
    let Ok(Certificate { tbs_certificate: leaf, .. }) = Certificate::from_der(leaf) else {
        return false;
    };
    let has_alt_name =
        leaf.extensions.iter().flatten().any(|it| it.extn_id == ID_CE_SUBJECT_ALT_NAME);
    let mut attributes = leaf.subject.0.iter().flat_map(|part| part.0.iter());
    let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
    let matches = |common: &[u8]| {
        wildcard
            .as_deref()
            .into_iter()
            .chain([host])
            .any(|name| name.as_bytes().eq_ignore_ascii_case(common))
    };
    !has_alt_name
        && attributes.find(|it| it.oid == COMMON_NAME).is_some_and(|it| matches(it.value.value()))
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verdict = match self.usual.verify_server_cert(leaf, chain, name, ocsp, now) {
            Err(error) if is_trusted_itself(&error, leaf, &self.trusted) => {
                verify_server_name(&leaf.try_into()?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        };
        match verdict {
            // The name is checked last, so a certificate that fails on it has a valid chain.
            Err(Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if self.accepts_other_name(leaf, name) => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    usual_signature_checks!();
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.usual.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = match self.usual.verify_client_cert(leaf, chain, now) {
            Err(error) if is_trusted_itself(&error, leaf, &self.trusted) => {
                ClientCertVerified::assertion()
            }
            verdict => verdict?,
        };
        let names = PeerNames::of(leaf);
        match self.names.is_empty() || self.names.iter().any(|pattern| names.matches(pattern)) {
            true => Ok(verified),
            // The client gets the alert `access_denied`.
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    usual_signature_checks!();
}
