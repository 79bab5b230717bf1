//! Calls a server's admin listener.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;

use super::credentials::{TlsFlags, why_refused};
use crate::{net, tls::read_secret};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct AdminFlags {
    /// The server's admin listener
    #[arg(
        long,
        global = true,
        env = "PENSTOCK_ADMIN_ADDR",
        value_name = "ADDR",
        default_value = "127.0.0.1:6070"
    )]
    pub admin_addr: String,

    #[command(flatten)]
    pub client: AdminClient,
}

#[derive(clap::Args)]
pub struct ChangeFlags {
    /// The reason, for the server's log
    #[arg(long, global = true, value_name = "TEXT")]
    pub reason: Option<String>,

    #[command(flatten)]
    pub admin: AdminFlags,
}

#[derive(clap::Args)]
pub struct AdminClient {
    /// A file with the admin token, if the server has one
    #[arg(long, global = true, env = "PENSTOCK_ADMIN_TOKEN_FILE", value_name = "FILE")]
    admin_token_file: Option<PathBuf>,

    #[command(flatten)]
    tls: TlsFlags,

    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl AdminClient {
    /// Sends a request, and returns the body of a successful reply.
    pub fn call(&self, address: &str, method: &str, path: &str, body: Vec<u8>) -> Result<Bytes> {
        let (status, body) = self.exchange(address, method, path, body)?;
        self.accept(address, status, body)
    }

    #[tokio::main(flavor = "current_thread")]
    async fn exchange(
        &self,
        address: &str,
        method: &str,
        path: &str,
        body: Vec<u8>,
    ) -> Result<(http::StatusCode, Bytes)> {
        let mut request = http::Request::builder().method(method).uri(path);
        if let Some(file) = &self.admin_token_file {
            request =
                request.header("authorization", format!("Bearer {}", read_secret(file)?.trim()));
        }
        let (address, tls) = self.tls.for_address(address);
        let exchange = net::http_exchange(address, tls.as_ref(), request.body(body)?);
        let exchanged =
            tokio::time::timeout(TIMEOUT, exchange).await.ok().context("no answer").flatten();
        let explain = |error: anyhow::Error| match why_refused(&error) {
            Some(cause) => anyhow!("{address}: {cause}"),
            None if tls.is_none() && error.is::<hyper::Error>() => {
                anyhow!("--admin-addr: {error:#}. If it uses TLS, give --ca-file")
            }
            None => error.context("--admin-addr"),
        };
        exchanged.map_err(explain)
    }

    fn accept(&self, address: &str, status: http::StatusCode, body: Bytes) -> Result<Bytes> {
        if status == http::StatusCode::UNAUTHORIZED {
            match self.admin_token_file {
                Some(_) => {
                    bail!("{address} does not know this token, or cannot read its own file of them")
                }
                None => bail!("{address} needs a token: give --admin-token-file"),
            }
        }
        if !status.is_success() {
            let problem: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            let detail = problem["detail"].as_str().unwrap_or(status.as_str());
            if status == http::StatusCode::METHOD_NOT_ALLOWED || detail == "no such route" {
                bail!(
                    "{address}: {detail}. Is it an admin listener? Drop-in mode has one only under PENSTOCK_ADMIN_ADDR"
                );
            }
            bail!("{address}: {detail}");
        }
        Ok(body)
    }
}
