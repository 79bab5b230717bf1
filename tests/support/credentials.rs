//! A caller that may use TLS, show a certificate and send a token.

use std::{
    fs,
    io::{self, Read, Write},
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tonic::{
    Code,
    transport::{Certificate, Channel, ClientTlsConfig, Identity},
};

use super::{
    certificates::Issued,
    process::{connect, in_time},
};

#[derive(Clone, Copy, Default)]
pub struct Credentials<'a> {
    /// With none, it calls in plain text.
    pub ca: Option<&'a str>,
    pub certificate: Option<&'a Issued>,
    pub token: Option<&'a str>,
}

impl Credentials<'_> {
    /// Calls any gRPC method, and gives only its code.
    pub async fn call(
        &self,
        address: &str,
        path: &str,
        message: impl prost::Message + 'static,
    ) -> Code {
        let scheme = if self.ca.is_some() { "https" } else { "http" };
        let mut endpoint = Channel::from_shared(format!("{scheme}://{address}")).unwrap();
        if let Some(ca) = self.ca {
            let read = |path: &str| fs::read(path).unwrap();
            let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(ca)));
            if let Some(own) = self.certificate {
                tls = tls.identity(Identity::from_pem(read(&own.cert), read(&own.key)));
            }
            endpoint = endpoint.tls_config(tls).unwrap();
        }
        let mut request = tonic::Request::new(message);
        if let Some(token) = self.token {
            let header = format!("Bearer {token}").parse().unwrap();
            request.metadata_mut().insert("authorization", header);
        }
        let mut client = tonic::client::Grpc::new(endpoint.connect_lazy());
        client.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<_, ()>::default();
        let answer =
            in_time("a call is answered", client.unary(request, path.parse().unwrap(), codec));
        answer.await.map_or_else(|status| status.code(), |_| Code::Ok)
    }

    /// Sends a request such as `GET /metrics`, and gives the status and the whole response.
    pub fn send(&self, address: &str, route: &str, body: &str) -> io::Result<(u16, String)> {
        let token = self.token.map(|token| format!("authorization: Bearer {token}\r\n"));
        let request = format!(
            "{route} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n{}content-length: {}\r\n\r\n{body}",
            token.unwrap_or_default(),
            body.len()
        );
        let Some(ca) = self.ca else { return exchange(connect(address), &request) };
        let name = "127.0.0.1".try_into().unwrap();
        let session = ClientConnection::new(Arc::new(self.tls_config(ca)), name).unwrap();
        exchange(StreamOwned::new(session, connect(address)), &request)
    }

    #[allow(deprecated, reason = "the server is built with ring alone")]
    fn tls_config(&self, ca: &str) -> ClientConfig {
        let read = |path: &str| CertificateDer::from_pem_file(path).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(read(ca)).unwrap();
        let builder =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder =
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let Some(own) = self.certificate else { return builder.with_no_client_auth() };
        let key = PrivateKeyDer::from_pem_file(&own.key).unwrap();
        builder.with_client_auth_cert(vec![read(&own.cert)], key).unwrap()
    }
}

fn exchange(mut stream: impl Read + Write, request: &str) -> io::Result<(u16, String)> {
    stream.write_all(request.as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let status = response.split(' ').nth(1).and_then(|status| status.parse().ok());
    Ok((status.ok_or(io::ErrorKind::InvalidData)?, response))
}
