//! A handler for each admin route, which reads the request and calls the module that does the work.

use std::{io, sync::Arc};

use axum::{Extension, extract::Request};
use http::{Method, Uri};
use tonic::Status;

use super::{
    JSON_TYPE, adjustments,
    bounds::{self, Bounded},
    charges, credits, customer,
    explain::add_recent_denials,
    grants::{self, Action},
    import, override_list, overrides, page, reset, rules, status, usage,
};
use crate::{
    access::Domains,
    api::{
        listing::{self, STATUS_LISTINGS},
        reply::{self, Reply},
        router::Answer,
    },
    fleet::{Fleet, READS_FOR_A_REPORT},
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
    pub domains: Domains,
}

/// Reads a message, and refuses it if it is about a domain that is not the user's.
async fn read<M: Bounded + prost::Name + Default + Send + 'static>(
    request: Request,
    context: &Context,
) -> Result<M, Status> {
    let message: M = reply::read(request, &context.limiter).await?;
    message.check(context).map(|()| message)
}

/// Returns a report's query, unless it names a domain that is not the user's.
fn report_query<'u>(context: &Context, uri: &'u Uri) -> Result<&'u str, Status> {
    let query = uri.query().unwrap_or_default();
    let given = url::form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "domain");
    bounds::check_domain(context, &given.last().unwrap_or_default().1).map(|()| query)
}

pub async fn adjust(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context).await?;
    Ok(adjustments::adjust(&context.limiter, &context.actor, message).await?)
}

pub async fn give_grant(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context).await?;
    Ok(grants::grant(&context.limiter, &context.actor, Action::Give, message).await?)
}

pub async fn take_back_grant(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context).await?;
    Ok(grants::grant(&context.limiter, &context.actor, Action::TakeBack, message).await?)
}

pub async fn list_overrides(context: Extension<Context>) -> Answer {
    Ok(override_list::list(&context.limiter, context.domains.clone()).await?)
}

pub async fn set_override(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context).await?;
    Ok(overrides::set(&context.limiter, &context.actor, message).await?)
}

pub async fn remove_override(context: Extension<Context>, request: Request) -> Answer {
    let message: v1::Override = reply::read(request, &context.limiter).await?;
    match &*message.id {
        "" => message.check(&context)?,
        id => bounds::check_override_id(&context, id).await?,
    }
    Ok(overrides::remove(&context.limiter, &context.actor, message).await?)
}

pub async fn import_overrides(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context).await?;
    Ok(import::import(&context.limiter, &context.actor, message).await?)
}

pub async fn reset(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context).await?;
    Ok(reset::reset(&context.limiter, &context.actor, message).await?)
}

pub async fn explain(context: Extension<Context>, request: Request) -> Answer {
    let message: v1::ExplainRequest = read(request, &context).await?;
    check_explained_keys(&message)?;
    let (domain, now) = (message.domain.clone(), context.limiter.shared.clock.now());
    let mut explanation = super::explain(&context.limiter, message, true).await?;
    add_recent_denials(&mut explanation, &domain, &context.fleet, now).await;
    Ok(reply::json(&explanation)?)
}

pub async fn customer(context: Extension<Context>, request: Request) -> Answer {
    let message = read(request, &context).await?;
    Ok(customer::customer(&context.limiter, message).await?)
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
    Ok(charges::page(&context.limiter, report_query(&context, &uri)?).await?)
}

pub async fn credits(context: Extension<Context>, uri: Uri) -> Answer {
    Ok(credits::page(&context.limiter, report_query(&context, &uri)?).await?)
}

pub async fn usage(context: Extension<Context>, uri: Uri) -> Answer {
    Ok(usage::page(&context.limiter, report_query(&context, &uri)?).await?)
}

pub async fn status(context: Extension<Context>, uri: Uri) -> Answer {
    Ok(status::status(
        &context.limiter,
        &context.fleet,
        context.domains.clone(),
        uri.query().unwrap_or_default(),
    )
    .await?)
}

pub async fn top(context: Extension<Context>) -> Answer {
    let domains = context.domains.clone();
    context.limiter.refresh_watchlist(READS_FOR_A_REPORT).await;
    write_listing(&context, move |out, shared| {
        let mut report = shared.top_report();
        report.keep_domains(|domain| domains.has(domain));
        serde_json::to_writer(&mut *out, &report.truncated(TOP_CALLERS))?;
        writeln!(out)
    })
    .await
}

pub async fn fleet(context: Extension<Context>) -> Answer {
    let mut report = context.fleet.report(&context.limiter, &context.domains).await;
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
    let domains = context.domains.clone();
    write_listing(&context, move |out, shared| rules::write_rules(out, shared, &domains, most))
        .await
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
