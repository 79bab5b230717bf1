//! Verifies a peer's certificate as rustls does, with two exceptions. A self-signed certificate that is
//! itself in the CA file is accepted, as in OpenSSL and Go. With `any_name`, the server's name is not
//! checked.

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

#[derive(Debug)]
pub struct ServerVerifier {
    pub usual: Arc<WebPkiServerVerifier>,
    /// The certificates in the CA file.
    pub trusted: Vec<CertificateDer<'static>>,
    pub any_name: bool,
}

#[derive(Debug)]
pub struct ClientVerifier {
    pub usual: Arc<dyn ClientCertVerifier>,
    /// The certificates in the CA file.
    pub trusted: Vec<CertificateDer<'static>>,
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
            )) if self.any_name => Ok(ServerCertVerified::assertion()),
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
        match self.usual.verify_client_cert(leaf, chain, now) {
            Err(error) if is_trusted_itself(&error, leaf, &self.trusted) => {
                Ok(ClientCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    usual_signature_checks!();
}
