//! Posts one event, signed as Standard Webhooks specifies.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::{Client, header::CONTENT_TYPE, redirect::Policy};
use ring::hmac;
use serde::Serialize;
use url::Url;

use crate::{
    time::{Micros, SECOND},
    tls::{ClientTls, read_secret},
};

const LEAST_SECRET_BYTES: usize = 16;
const MOST_SECRETS: usize = 8;

pub struct Webhook {
    /// It may hold a token, so it is never logged.
    url: Url,
    secret_file: PathBuf,
    client: Client,
}

impl Webhook {
    pub const TIMEOUT: Duration = Duration::from_secs(15);

    pub fn new(url: &str, secret_file: PathBuf, ca_file: Option<PathBuf>) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url =
            url.context("--webhook-url must be a URL that starts with http:// or https://")?;
        let client = Client::builder().redirect(Policy::none()).no_proxy().timeout(Self::TIMEOUT);
        // A plain URL needs no root certificates, which a small image may lack.
        let tls = ClientTls { ca_file, ..ClientTls::default() };
        let tls = if url.scheme() == "https" { tls.load()? } else { ClientTls::trusting_nobody()? };
        let client = client.tls_backend_preconfigured(tls).user_agent("penstock").build()?;
        let webhook = Self { url, secret_file, client };
        webhook.read_keys()?;
        Ok(webhook)
    }

    /// Succeeds if the webhook answers with a status in 2xx. The answer's body is never read.
    pub async fn send(&self, id: &str, body: &impl Serialize, now: Micros) -> Result<()> {
        let (body, timestamp) = (serde_json::to_string(body)?, now / SECOND);
        let signed = format!("{id}.{timestamp}.{body}");
        let sign = |key| format!("v1,{}", STANDARD.encode(hmac::sign(key, signed.as_bytes())));
        let signatures = self.read_keys()?.iter().map(sign).collect::<Vec<_>>().join(" ");
        let request = (self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/json"))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", signatures);
        let status = request.body(body).send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(
            !status.is_redirection(),
            "it has answered {status}, and redirects are not followed"
        );
        ensure!(status.is_success(), "it has answered {status}");
        Ok(())
    }

    /// The file has a secret on each line. It is read for each event, so that it can be rotated.
    fn read_keys(&self) -> Result<Vec<hmac::Key>> {
        let (text, file) = (read_secret(&self.secret_file)?, self.secret_file.display());
        let read = |(number, line): (usize, &str)| {
            let secret = STANDARD.decode(line.strip_prefix("whsec_").unwrap_or(line)).ok();
            let secret = secret.filter(|secret| secret.len() >= LEAST_SECRET_BYTES).with_context(|| {
                format!(
                    "{file}:{number}: a webhook's secret is whsec_ and at least {LEAST_SECRET_BYTES} bytes in \
                     base64, as `echo whsec_$(openssl rand -base64 32)` prints"
                )
            })?;
            Ok(hmac::Key::new(hmac::HMAC_SHA256, &secret))
        };
        let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
        let keys = lines.map(read).collect::<Result<Vec<_>>>()?;
        ensure!(
            (1..=MOST_SECRETS).contains(&keys.len()),
            "{file}: must have 1 to {MOST_SECRETS} secrets"
        );
        Ok(keys)
    }
}
