//! The flags of `serve` that name a control plane, a trace collector or a webhook.

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use http::HeaderMap;
use url::Url;

use super::regular_file;
use crate::{
    features::notify::{self, server::Webhook},
    server::XdsSettings,
    telemetry::{OtlpProtocol, OtlpSettings},
    tls::{ClientTls, Identity},
};

#[derive(clap::Args)]
pub struct XdsFlags {
    /// Take the policy from this control plane, over ADS, in place of --config
    #[arg(long, value_name = "ADDR")]
    xds_addr: Option<String>,

    /// The node id to give to the control plane
    #[arg(long, value_name = "ID", default_value = "penstock")]
    xds_node_id: String,

    /// Use TLS to the control plane. Any of the next four flags implies this
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
    xds_tls: bool,

    /// The CA of the control plane's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    xds_ca_file: Option<PathBuf>,

    /// The certificate to show to the control plane, for mutual TLS
    #[arg(long, value_name = "FILE", requires = "xds_key_file")]
    xds_cert_file: Option<PathBuf>,

    /// The private key of the certificate above
    #[arg(long, value_name = "FILE", requires = "xds_cert_file")]
    xds_key_file: Option<PathBuf>,

    /// The name that the control plane's certificate must have [default: the address's host]
    #[arg(long, value_name = "NAME")]
    xds_server_name: Option<String>,
}

impl XdsFlags {
    pub fn into_settings(self) -> Result<Option<XdsSettings>> {
        let Some(address) = self.xds_addr else { return Ok(None) };
        let identity = Identity::from_files(self.xds_cert_file, self.xds_key_file);
        let tls = ClientTls {
            ca_file: self.xds_ca_file,
            identity,
            server_name: self.xds_server_name,
            ..ClientTls::default()
        };
        let tls = Some(tls).filter(|tls| self.xds_tls || tls.is_given());
        tls.as_ref().map(ClientTls::load).transpose()?;
        Ok(Some(XdsSettings {
            address,
            node_id: self.xds_node_id,
            node_metadata: Vec::new(),
            headers: HeaderMap::new(),
            tls,
        }))
    }
}

#[derive(clap::Args)]
pub struct TraceFlags {
    /// Send traces to this OpenTelemetry collector, as in http://collector:4318
    #[arg(long, value_name = "URL")]
    otlp_endpoint: Option<Url>,

    /// The protocol with which traces are sent
    #[arg(long, value_name = "PROTOCOL", default_value = "http", ignore_case = true)]
    otlp_protocol: OtlpProtocol,

    /// Headers to send to the collector
    #[arg(long, value_name = "NAME=VALUE,...", hide_env_values = true)]
    otlp_headers: Option<String>,

    /// The CA of an https collector [default: the system's]
    #[arg(long, value_name = "FILE")]
    otlp_ca_file: Option<PathBuf>,

    /// The share of calls to trace, of those that come with no trace of their own
    #[arg(long, value_name = "RATIO", default_value = "0")]
    trace_sample_ratio: f64,

    /// The service's name in traces
    #[arg(long, value_name = "NAME", default_value = "penstock")]
    trace_service_name: String,
}

impl TraceFlags {
    pub fn into_settings(self) -> Result<Option<OtlpSettings>> {
        let Some(endpoint) = self.otlp_endpoint else { return Ok(None) };
        ensure!(
            ["http", "https"].contains(&endpoint.scheme()),
            "--otlp-endpoint must start with http:// or https://"
        );
        ensure!(
            (0.0..=1.0).contains(&self.trace_sample_ratio),
            "--trace-sample-ratio must be from 0 to 1"
        );
        let headers = self.otlp_headers.as_deref().map(OtlpSettings::parse_headers);
        let headers = headers.transpose().map_err(|cause| anyhow!("--otlp-headers {cause}"))?;
        Ok(Some(OtlpSettings {
            endpoint: OtlpSettings::traces_url(endpoint, self.otlp_protocol),
            protocol: self.otlp_protocol,
            headers: headers.unwrap_or_default(),
            tls: ClientTls { ca_file: self.otlp_ca_file, ..ClientTls::default() },
            resource: vec![("service.name".into(), self.trace_service_name)],
            sample_ratio: self.trace_sample_ratio,
        }))
    }
}

#[derive(clap::Args)]
pub struct WebhookFlags {
    /// Where to post the alerts of limits that have `notify`
    #[arg(long, value_name = "URL", requires = "webhook_secret_file", hide_env_values = true)]
    webhook_url: Option<String>,

    /// A file with the secret that signs the alerts: whsec_ and then base64. Several lines give several
    /// signatures
    #[arg(long, value_name = "FILE", requires = "webhook_url", value_parser = regular_file)]
    webhook_secret_file: Option<PathBuf>,

    /// The CA of an https webhook [default: the system's]
    #[arg(long, value_name = "FILE", requires = "webhook_url")]
    webhook_ca_file: Option<PathBuf>,

    /// The most alerts that wait for the webhook in each store. Past this number, the oldest are dropped
    #[arg(long, value_name = "N", default_value = "100000")]
    max_webhook_backlog: NonZeroUsize,
}

impl WebhookFlags {
    pub fn into_settings(self) -> Result<notify::server::Settings> {
        let given = self.webhook_url.zip(self.webhook_secret_file);
        let webhook =
            given.map(|(url, secret_file)| Webhook::new(&url, secret_file, self.webhook_ca_file));
        Ok(notify::server::Settings {
            webhook: webhook.transpose()?,
            max_backlog: self.max_webhook_backlog.get(),
        })
    }
}
