//! `penstock check`, which makes one call to a running server.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{io::AsyncReadExt, time::timeout};

use super::{
    credentials::{TlsFlags, why_refused},
    descriptors::{CallArguments, CostFlags},
    output::{print, seconds, table},
};
use crate::{
    access::read_tokens,
    api::json,
    net,
    proto::v1::{self, limiter_client::LimiterClient},
    tls::ClientTls,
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

    /// A file with one of the tokens that the server's callers file names
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    #[command(flatten)]
    tls: TlsFlags,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(flags: Flags) -> Result<ExitCode> {
    let (address, tls) = flags.tls.for_address(&flags.grpc_addr);
    let message = v1::CheckRequest { no_wait: flags.no_wait, ..flags.cost.request(&flags.call)? };
    let mut request = tonic::Request::new(message);
    if let Some(file) = &flags.token_file {
        let token = read_tokens(file)?.pop().context("--token-file holds no token")?;
        let header = format!("Bearer {token}").parse();
        request.metadata_mut().insert("authorization", header.context("--token-file")?);
    }
    let answer = match LimiterClient::new(net::grpc_channel(address, tls.clone()).await?)
        .check(request)
        .await
    {
        Ok(answer) => answer.into_inner(),
        Err(status) if std::error::Error::source(&status).is_some() => {
            bail!("{address}: {}", why_no_answer(address, tls).await)
        }
        Err(status) => bail!("{address}: {}", status.message()),
    };
    print(if flags.json { json::encode(&answer)? } else { describe(&answer, &flags.call).into() })?;
    Ok(u8::from(!answer.allowed).into())
}

/// TLS 1.3 refuses a certificate after the handshake, and the gRPC client hides that error. So this connects again.
async fn why_no_answer(address: &str, tls: Option<ClientTls>) -> String {
    let reading = async {
        anyhow::Ok(net::dial(address, Some(&tls.context("no TLS")?)).await?.read_u8().await?)
    };
    let error = timeout(Duration::from_secs(2), reading).await.ok().and_then(Result::err);
    let usual =
        || "it does not answer as a gRPC listener: check the port, and --ca-file".to_owned();
    error.as_ref().and_then(why_refused).unwrap_or_else(usual)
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
        (false, None, _) if answer.limits.iter().any(|limit| limit.shortage == "no_price") => {
            "denied: this call has no price".to_owned()
        }
        (false, None, _) => "denied: this call costs more than the limit ever allows".to_owned(),
    };
    text += if answer.degraded { " (degraded: the store did not answer)\n" } else { "\n" };
    if !answer.reservation.is_empty() {
        text += &format!("reservation {}\n", answer.reservation);
    }
    let row = |limit: &v1::LimitStatus, note: &str| {
        let is_blank = (answer.degraded || limit.shortage == "no_price")
            && limit.remaining == 0
            && limit.reset_after == Some(Default::default());
        let argument = call.descriptors.get(limit.descriptor_index as usize);
        [
            argument.map(|argument| argument.shown()).unwrap_or_default(),
            limit.name.clone(),
            limit.algorithm.clone(),
            if is_blank {
                "unknown".to_owned()
            } else if limit.credit > 0 {
                let own = limit.remaining.saturating_sub(limit.credit);
                format!("{own} of {}, and {} of credit", limit.limit, limit.credit)
            } else if limit.used > limit.limit && limit.remaining == 0 {
                format!("0 of {} ({} used)", limit.limit, limit.used)
            } else {
                format!("{} of {}", limit.remaining, limit.limit)
            },
            limit.reset_after.filter(|_| !is_blank).map(seconds).unwrap_or_default(),
            match (limit.allowed, limit.blocked) {
                (true, _) => format!("allows{note}"),
                (false, true) => format!("blocks{note}"),
                (false, false) if limit.shortage.is_empty() => format!("denies{note}"),
                (false, false) if limit.shortage == "no_price" => format!("denies: no price{note}"),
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
