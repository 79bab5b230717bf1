//! Recognises the JSON logs of Caddy and Traefik.

use super::{cell::Cell, json};

/// A column that those logs gain. It has the name of the one in Envoy's.
pub const FORWARDED_FOR: &str = "x_forwarded_for";

/// Fields that only Traefik's access log has. Its settings may drop any of them.
const OF_TRAEFIK: [&str; 3] = ["StartUTC", "StartLocal", "DownstreamStatus"];
/// Other logs have these too, but not beside the `msg` that Traefik always writes.
const OF_TRAEFIK_AND_OTHERS: [&str; 3] = ["ClientAddr", "ClientHost", "RequestPath"];

/// A proxy whose JSON access log has a meaning of its own for `duration`. Envoy's is the usual one.
#[derive(Clone, Copy, PartialEq)]
pub enum Proxy {
    Caddy,
    Traefik,
}

impl Proxy {
    /// Returns the proxy whose access log the row is from. Caddy's error log has the same fields, and is not one.
    pub fn of(cells: &[Cell]) -> Option<Self> {
        cells.iter().find_map(|Cell { column, text }| match &**column {
            "logger" if text.as_ref()?.starts_with(b"http.log.access") => Some(Self::Caddy),
            name if OF_TRAEFIK_AND_OTHERS.contains(&name) => {
                cells.iter().any(|cell| cell.column == "msg").then_some(Self::Traefik)
            }
            name => OF_TRAEFIK.contains(&name).then_some(Self::Traefik),
        })
    }

    /// Returns the list of addresses that the proxy gives the gate if it trusts its peer, which comes last.
    pub fn forwarded_for(self, cells: &[Cell]) -> Cell<'static> {
        let names = match self {
            Self::Caddy => ["request.headers.X-Forwarded-For", "request.remote_ip"],
            // `ClientHost` is the header that a trusted peer has sent, or else that peer.
            Self::Traefik => ["ClientHost", "ClientAddr"],
        };
        let text = |name: &str| match cells.iter().find(|cell| cell.is(name)) {
            Some(cell) => cell.text.clone(),
            None => json::find_below(cells, name)?,
        };
        let list = names.into_iter().filter_map(text).collect::<Vec<_>>().join(&b',');
        Cell { column: FORWARDED_FOR.into(), text: (!list.is_empty()).then(|| list.into()) }
    }
}

/// Whether the row shows that its file is a proxy's log, even if the file has only errors and messages.
pub fn has_written(cells: &[Cell]) -> bool {
    let is_caddys = |cell: &Cell| {
        let logger = cell.text.as_deref().filter(|_| cell.column == "logger").unwrap_or_default();
        logger.starts_with(b"http.log") || logger == b"tls.cache.maintenance"
    };
    Proxy::of(cells).is_some() || cells.iter().any(is_caddys)
}
