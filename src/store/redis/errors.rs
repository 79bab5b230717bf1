//! Classifies Redis's errors. They are recognised by their text, since scripts and proxies wrap them.

use redis::ServerError;

use crate::{
    store::{Cause, Failure},
    tls,
};

pub const CLUSTER_NODE: &str = "this is a Cluster node: use redis+cluster://";
pub const SENTINEL: &str = "this is a sentinel: use redis+sentinel://";

/// Errors from a node that temporarily cannot take any work.
const TRANSIENT: [&str; 7] =
    ["LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN", "MISCONF", "NOREPLICAS", "no upstream host"];

/// Errors that Redis returns before a command or a script has changed anything.
const BEFORE_ANY_WRITE: [&str; 7] =
    ["NOPERM", "NOAUTH", "NOSCRIPT", "READONLY", "CROSSSLOT", "MOVED", "unknown command"];

const PASSWORD: &str = "check the user and the password";
const ACL: &str = "give the user the ACL in docs/operations.md, with a pattern for these keys";
const SCRIPTS: &str = "Penstock needs a Redis that allows EVAL and EVALSHA";
const CERTIFICATE: &str = "check the CA, the server name and the client certificate";

/// Errors that a retry cannot fix, each with advice for the operator.
const REFUSALS: [(&str, &str); 19] = [
    ("NOAUTH", PASSWORD),
    ("WRONGPASS", PASSWORD),
    ("authentication failed", PASSWORD),
    ("NOPERM", ACL),
    ("user executing the script", ACL),
    ("ACL failure", ACL),
    ("unknown command", SCRIPTS),
    ("unsupported command", SCRIPTS),
    ("Unknown Redis command", "a command that the scripts need is disabled"),
    tls::VERSION_1,
    (
        "not valid for name",
        "check the server name: the certificate must have it as a subjectAltName",
    ),
    ("invalid peer certificate", CERTIFICATE),
    ("received fatal alert", CERTIFICATE),
    ("READONLY", "name the primary, or use redis+sentinel://"),
    ("DB index is out of range", "check the URL's database number"),
    ("cluster support disabled", "use redis:// for a single server"),
    ("No such master", "check the name at the end of the Sentinel URL"),
    (CLUSTER_NODE, "change the URL's scheme"),
    (SENTINEL, "change the URL's scheme"),
];

/// Returns the advice for the operator, if the error is one that a retry cannot fix.
pub fn remedy(error: &anyhow::Error) -> Option<&'static str> {
    // The client shows the codes that it knows in its own spelling, such as `NoPerm`.
    let text = format!("{error:#}").to_lowercase();
    REFUSALS.iter().find(|(sign, _)| text.contains(&sign.to_lowercase())).map(|(_, remedy)| *remedy)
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
