//! A certificate authority, and what it issues.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use tempfile::TempDir;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    files: TempDir,
}

/// Paths of PEM files.
pub struct Issued {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("CA {}", fastrand::u64(..)));
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { issuer, files: TempDir::new().unwrap() }
    }

    pub fn cert(&self) -> String {
        self.save(self.issuer.pem())
    }

    /// For a DNS name, an address or a URI.
    pub fn issue(&self, name: &str) -> Issued {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        if name.contains("://") {
            params.subject_alt_names = vec![SanType::URI(name.try_into().unwrap())];
        }
        // Envoy refuses a server with the default kind of key, P-384.
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let cert = params.signed_by(&key, &self.issuer).unwrap();
        Issued { cert: self.save(cert.pem()), key: self.save(key.serialize_pem()) }
    }

    fn save(&self, pem: String) -> String {
        let path = self.files.path().join(format!("{}.pem", fastrand::u64(..)));
        fs::write(&path, pem).unwrap();
        path.display().to_string()
    }
}
