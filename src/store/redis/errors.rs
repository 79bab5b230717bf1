//! Classifies Redis's errors. They are recognised by their text, since scripts and proxies wrap them.

use std::{error::Error, sync::Arc};

use redis::ServerError;

use crate::{
    net,
    store::{Cause, Failure},
    tls,
};

pub const CLUSTER_NODE: &str = "this is a Cluster node: use redis+cluster://";
pub const SENTINEL: &str = "this is a sentinel: use redis+sentinel://";
pub const HAS_TLS: &str = "this server speaks TLS: use rediss";
pub const HAS_NO_TLS: &str = "this server does not speak TLS: use redis, not rediss";

/// Errors from a node that temporarily cannot take any work.
const TRANSIENT: [&str; 7] =
    ["LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN", "MISCONF", "NOREPLICAS", "no upstream host"];

/// Other errors that pass by themselves: from Penstock, from a Redis that is busy, and from a proxy or a
/// sentinel whose servers are away.
const PASSING: [&str; 14] = [
    "no answer",
    "connection was closed",
    "no slots assigned",
    "max number of clients",
    "TRYAGAIN",
    "upstream failure",
    "finished with",
    "connection refused",
    "connection reset",
    "connection aborted",
    "connection timed out",
    "broken pipe",
    "no route to host",
    "unreachable",
];

/// Errors that Redis returns before a command or a script has changed anything.
const BEFORE_ANY_WRITE: [&str; 7] =
    ["NOPERM", "NOAUTH", "NOSCRIPT", "READONLY", "CROSSSLOT", "MOVED", "unknown command"];

const PASSWORD: &str = "check the user and the password";
const ACL: &str =
    "give the user the ACL in docs/redis.md or, in drop-in mode, that in docs/migrating.md";
const SCRIPTS: &str = "Penstock needs a Redis that allows EVAL and EVALSHA";
const CERTIFICATE: &str = "check the CA, the server name and the client certificate";

const OTHER: &str = "correct what the error names, and check that the URL leads to Redis";

/// Advice that is more exact than [`OTHER`], and the text of the error that it is for.
const ADVICE: [(&str, &str); 22] = [
    ("NOAUTH", PASSWORD),
    ("WRONGPASS", PASSWORD),
    ("authentication failed", PASSWORD),
    ("NOPERM", ACL),
    ("user executing the script", ACL),
    ("ACL failure", ACL),
    ("unknown command 'SENTINEL", "name the sentinels, or use redis:// for a single server"),
    ("unknown command", SCRIPTS),
    ("unsupported command", SCRIPTS),
    ("Unknown Redis command", "a command that the scripts need is disabled"),
    tls::VERSION_1,
    (
        "not valid for name",
        "the certificate must have the server name as a subjectAltName. If a Cluster or a sentinel \
         announces addresses, give the certificate's name in --redis-server-name or --store-server-name",
    ),
    ("invalid peer certificate", CERTIFICATE),
    ("received fatal alert", CERTIFICATE),
    ("READONLY", "name the primary, or use redis+sentinel://"),
    ("DB index is out of range", "check the URL's database number"),
    ("cluster support disabled", "use redis:// for a single server"),
    ("No such master", "check the name at the end of the Sentinel URL"),
    (CLUSTER_NODE, "change the URL's scheme"),
    (SENTINEL, "change the URL's scheme"),
    (HAS_TLS, "change the URL's scheme"),
    (HAS_NO_TLS, "change the URL's scheme"),
];

/// Returns advice for the operator, unless the error is of a kind that passes by itself.
pub fn remedy(error: &anyhow::Error) -> Option<&'static str> {
    // The client takes an error's first word for a code, and shows it as `NoPerm` or as `"upstream": failure`.
    let plain = |text: &str| text.to_lowercase().replace(['"', ':'], "");
    let text = plain(&format!("{error:#}"));
    let says = |sign: &str| text.contains(&plain(sign));
    if error.chain().any(is_unreachable) || TRANSIENT.into_iter().chain(PASSING).any(says) {
        return None;
    }
    Some(ADVICE.iter().find(|(sign, _)| says(sign)).map_or(OTHER, |(_, advice)| advice))
}

fn is_unreachable(cause: &(dyn Error + 'static)) -> bool {
    // The client keeps an I/O error in an `Arc`.
    let shared = cause.downcast_ref::<Arc<dyn Error + Send + Sync>>();
    shared.map_or(cause, |shared| &**shared).downcast_ref().is_some_and(net::is_unreachable)
}

fn says(error: &ServerError, sign: &str) -> bool {
    error.code() == sign || error.details().is_some_and(|text| text.contains(sign))
}

/// Whether the error is about one Cluster slot, rather than the whole node.
pub fn is_redirection(error: &ServerError) -> bool {
    matches!(error.code(), "MOVED" | "ASK" | "TRYAGAIN") || says(error, "not served")
}

/// A script that gets this error has changed nothing, since Redis checks memory only on its first write.
pub fn is_out_of_memory(error: &ServerError) -> bool {
    error.code() == "OOM" || says(error, "OOM command not allowed")
}

pub fn is_transient(error: &ServerError) -> bool {
    TRANSIENT.iter().any(|sign| says(error, sign))
}

pub fn failure_of(error: &ServerError) -> Failure {
    if is_out_of_memory(error) {
        Cause::Full.not_run()
    } else if is_transient(error) || BEFORE_ANY_WRITE.iter().any(|sign| says(error, sign)) {
        Cause::Unavailable.not_run()
    } else {
        // A script that fails keeps the writes that it has made.
        Cause::Unavailable.in_doubt()
    }
}
