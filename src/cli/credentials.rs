//! How a command reaches a listener that uses TLS, and what it says when its certificate is refused.

use std::path::PathBuf;

use crate::tls::{ClientTls, Identity};

#[derive(clap::Args)]
pub struct TlsFlags {
    /// Use TLS, and trust this CA. Without it, an address that starts with https:// trusts the system's
    #[arg(long, global = true, env = "PENSTOCK_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// The certificate to show, for mutual TLS
    #[arg(
        long,
        global = true,
        env = "PENSTOCK_CERT_FILE",
        value_name = "FILE",
        requires = "key_file"
    )]
    cert_file: Option<PathBuf>,

    /// The private key of the certificate above
    #[arg(
        long,
        global = true,
        env = "PENSTOCK_KEY_FILE",
        value_name = "FILE",
        requires = "cert_file"
    )]
    key_file: Option<PathBuf>,

    /// The name that the server's certificate must have [default: the address's host]
    #[arg(long, global = true, env = "PENSTOCK_SERVER_NAME", value_name = "NAME")]
    server_name: Option<String>,
}

impl TlsFlags {
    /// Returns the address without any scheme, and the TLS to use there.
    pub fn for_address<'a>(&self, address: &'a str) -> (&'a str, Option<ClientTls>) {
        let tls = ClientTls {
            ca_file: self.ca_file.clone(),
            identity: Identity::from_files(self.cert_file.clone(), self.key_file.clone()),
            server_name: self.server_name.clone(),
            ..ClientTls::default()
        };
        match address.strip_prefix("https://") {
            Some(rest) => (rest.trim_end_matches('/'), Some(tls)),
            None => (address, Some(tls).filter(ClientTls::is_given)),
        }
    }
}

/// Explains an error that comes of the server's refusing this client's certificate.
pub fn why_refused(error: &anyhow::Error) -> Option<String> {
    let text = format!("{error:#}");
    let (_, alert) = text.split_once("received fatal alert: ")?;
    Some(match alert.split(|c: char| !c.is_alphanumeric()).next()? {
        "CertificateRequired" => {
            "the server wants a client certificate: give --cert-file and --key-file".into()
        }
        "AccessDenied" => {
            "the server has rejected the client certificate: none of its names is in --tls-client-san".into()
        }
        "UnknownCA" => {
            "the server has rejected the client certificate: it does not trust its CA".into()
        }
        alert @ ("BadCertificate"
        | "DecryptError"
        | "CertificateExpired"
        | "CertificateRevoked"
        | "CertificateUnknown"
        | "UnsupportedCertificate") => {
            format!("the server has rejected the client certificate: {alert}")
        }
        _ => return None,
    })
}
