//! `penstock check`, which makes one call to a running server.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, anyhow};

use super::{
    descriptors::{CallArguments, CostFlags},
    output::{print, seconds, table},
};
use crate::{
    api::json,
    net,
    proto::v1::{self, limiter_client::LimiterClient},
    tls::{ClientTls, Identity},
};

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    call: CallArguments,

    /// The server's gRPC listener
    #[arg(long, env = "PENSTOCK_GRPC_ADDR", value_name = "ADDR", default_value = "127.0.0.1:8081")]
    grpc_addr: String,

    #[command(flatten)]
    cost: CostFlags,

    /// Print a leaky bucket's delay instead of waiting for it
    #[arg(long)]
    no_wait: bool,

    /// Print the answer as JSON
    #[arg(long)]
    json: bool,

    /// Use TLS, trusting this CA
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// The certificate to show, for mutual TLS
    #[arg(long, value_name = "FILE", requires_all = ["key_file", "ca_file"])]
    cert_file: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: Flags) -> Result<ExitCode> {
    let identity = Identity::from_files(flags.cert_file, flags.key_file);
    let tls = flags.ca_file.map(|file| ClientTls {
        ca_file: Some(file),
        identity,
        ..ClientTls::default()
    });
    let mut client = LimiterClient::new(net::grpc_channel(&flags.grpc_addr, tls).await?);
    let request = v1::CheckRequest { no_wait: flags.no_wait, ..flags.cost.request(&flags.call)? };
    let answer = client.check(request).await;
    let answer = answer
        .map_err(|status| match std::error::Error::source(&status) {
            Some(_) => anyhow!(
                "{} does not answer as a gRPC listener: check the port, and --ca-file",
                flags.grpc_addr
            ),
            None => anyhow!("{}: {}", flags.grpc_addr, status.message()),
        })?
        .into_inner();
    print(if flags.json { json::encode(&answer)? } else { describe(&answer, &flags.call).into() })?;
    Ok(u8::from(!answer.allowed).into())
}

fn describe(answer: &v1::CheckResponse, call: &CallArguments) -> String {
    let delay = answer.delay.filter(|delay| *delay != prost_types::Duration::default());
    let mut text = match (answer.allowed, answer.retry_after, delay) {
        (true, _, Some(delay)) => format!("allowed after {}", seconds(delay)),
        (true, ..) if answer.shadows.iter().any(|shadow| !shadow.allowed) => {
            "allowed, though a shadow limit would deny it".to_owned()
        }
        (true, ..) if answer.limits.is_empty() && answer.shadows.is_empty() => {
            "allowed: no limit applies (`penstock explain` says why)".to_owned()
        }
        (true, ..) => "allowed".to_owned(),
        (false, Some(retry), _) => format!("denied: retry in {}", seconds(retry)),
        (false, None, _) => "denied: this cost never fits".to_owned(),
    };
    text += if answer.degraded { " (degraded: the store gave no verdict)\n" } else { "\n" };
    if !answer.reservation.is_empty() {
        text += &format!("reservation {}\n", answer.reservation);
    }
    let row = |limit: &v1::LimitStatus, note: &str| {
        let is_blank = answer.degraded
            && limit.remaining == 0
            && limit.reset_after == Some(Default::default());
        let argument = call.descriptors.get(limit.descriptor as usize);
        [
            argument.map(|argument| argument.shown()).unwrap_or_default(),
            limit.name.clone(),
            limit.algorithm.clone(),
            if is_blank {
                "unknown".to_owned()
            } else if limit.used > limit.limit {
                format!("0 of {} ({} used)", limit.limit, limit.used)
            } else {
                format!("{} of {}", limit.remaining, limit.limit)
            },
            limit.reset_after.filter(|_| !is_blank).map(seconds).unwrap_or_default(),
            match (limit.allowed, limit.blocked) {
                (true, _) => format!("allows{note}"),
                (false, true) => format!("blocks{note}"),
                (false, false) if limit.shortage.is_empty() => format!("denies{note}"),
                (false, false) if limit.shortage == "paused" => format!("denies: paused{note}"),
                (false, false) => format!("denies: the {} is short{note}", limit.shortage),
            },
        ]
    };
    let shadows = answer.shadows.iter().map(|shadow| row(shadow, " (shadow)"));
    let rows: Vec<_> = answer.limits.iter().map(|limit| row(limit, "")).chain(shadows).collect();
    if !rows.is_empty() {
        let heading = ["descriptor", "limit", "algorithm", "left", "full in", "verdict"];
        text += &table(heading, 3..5, rows);
    }
    text
}
