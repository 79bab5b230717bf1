//! A handler for each admin route, which reads the request and calls the module that does the work.

use std::{io, sync::Arc};

use axum::{Extension, extract::Request};
use http::{Method, Uri};
use tonic::Status;

use super::{
    JSON_TYPE, adjustments, charges,
    grants::{self, Action},
    import, override_list, overrides, page, reset, rules, status, usage,
};
use crate::{
    api::{
        listing::{self, STATUS_LISTINGS},
        reply::{self, Reply, read},
        router::Answer,
    },
    fleet::Fleet,
    limiter::{Limiter, Shared},
    proto::v1,
};

const TOP_CALLERS: usize = 50;
const FLEET_ROWS: usize = 256;
const MAX_EXPLAINED_KEY_BYTES: usize = 256;

/// Added to each request once its token has been accepted.
#[derive(Clone)]
pub struct Context {
    pub limiter: Arc<Limiter>,
    pub fleet: Arc<Fleet>,
    /// The caller's user name, for the audit log.
    pub actor: String,
}

pub async fn adjust(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    Ok(adjustments::adjust(&context.limiter, &context.actor, message).await?)
}

pub async fn give_grant(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    Ok(grants::grant(&context.limiter, &context.actor, Action::Give, message).await?)
}

pub async fn take_back_grant(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    Ok(grants::grant(&context.limiter, &context.actor, Action::TakeBack, message).await?)
}

pub async fn list_overrides(context: Extension<Context>) -> Answer {
    Ok(override_list::list(&context.limiter).await?)
}

pub async fn set_override(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    Ok(overrides::set(&context.limiter, &context.actor, message).await?)
}

pub async fn remove_override(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    Ok(overrides::remove(&context.limiter, &context.actor, message).await?)
}

pub async fn import_overrides(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    Ok(import::import(&context.limiter, &context.actor, message).await?)
}

pub async fn reset(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    Ok(reset::reset(&context.limiter, &context.actor, message).await?)
}

pub async fn explain(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context.limiter).await?;
    check_explained_keys(&message)?;
    Ok(reply::json(&super::explain(&context.limiter, message, true).await?)?)
}

/// Bounds keys, since an explanation quotes an unmatched one and escapes can make it seven times as long.
fn check_explained_keys(message: &v1::ExplainRequest) -> Result<(), Status> {
    let mut entries = message.descriptors.iter().flat_map(|descriptor| &descriptor.entries);
    if entries.any(|entry| entry.key.len() > MAX_EXPLAINED_KEY_BYTES) {
        let cause = format!("a key to be explained has at most {MAX_EXPLAINED_KEY_BYTES} bytes");
        return Err(Status::invalid_argument(cause));
    }
    Ok(())
}

pub async fn charges(context: Extension<Context>, uri: Uri) -> Answer {
    Ok(charges::page(&context.limiter, uri.query().unwrap_or_default()).await?)
}

pub async fn usage(context: Extension<Context>, uri: Uri) -> Answer {
    Ok(usage::page(&context.limiter, uri.query().unwrap_or_default()).await?)
}

pub async fn status(context: Extension<Context>, uri: Uri) -> Answer {
    Ok(status::status(&context.limiter, &context.fleet, uri.query().unwrap_or_default()).await?)
}

pub async fn top(context: Extension<Context>) -> Answer {
    write_listing(&context, |out, shared| {
        serde_json::to_writer(&mut *out, &shared.top.report().truncated(TOP_CALLERS))?;
        writeln!(out)
    })
    .await
}

pub async fn fleet(context: Extension<Context>) -> Answer {
    let mut report = context.fleet.report().await;
    write_listing(&context, move |out, _| {
        let summaries = report.summaries.into_iter();
        report.summaries = summaries.map(|summary| summary.truncated(FLEET_ROWS)).collect();
        serde_json::to_writer(&mut *out, &report)?;
        writeln!(out)
    })
    .await
}

pub async fn rules(context: Extension<Context>, uri: Uri) -> Answer {
    let most = uri.query().and_then(|query| query.strip_prefix("most=")?.parse().ok());
    let most = most.unwrap_or(usize::MAX);
    write_listing(&context, move |out, shared| rules::write_rules(out, shared, most)).await
}

async fn write_listing(
    context: &Context,
    write: impl FnOnce(&mut dyn io::Write, &Shared) -> io::Result<()> + Send + 'static,
) -> Answer {
    Ok(listing::write(&context.limiter.shared, &STATUS_LISTINGS, JSON_TYPE, write).await?)
}

/// Serves the status page's files. It is the fallback for every request that matches no route.
pub async fn page_asset(method: Method, uri: Uri) -> Reply {
    page::asset(uri.path()).filter(|_| method == Method::GET).unwrap_or_else(reply::no_such_route)
}
