//! Where and how the Go service listens.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};

use super::{Environment, NativeFlags};
use crate::tls::{Identity, ServerTls};

pub fn http_addr(env: &Environment) -> Result<String> {
    env.address("", "0.0.0.0", 8080)
}

pub fn grpc_addr(env: &Environment) -> Result<String> {
    match env.get("GRPC_UDS") {
        Some(path) => Ok(format!("unix:{path}")),
        None => env.address("GRPC_", "0.0.0.0", 8081),
    }
}

pub fn max_connection_age(env: &Environment) -> Result<Duration> {
    let age = env.duration("GRPC_MAX_CONNECTION_AGE")?.unwrap_or(Duration::from_hours(24));
    let allowed = Duration::from_millis(1)..=Duration::from_hours(365 * 24);
    ensure!(allowed.contains(&age), "GRPC_MAX_CONNECTION_AGE must be from 1ms to 365d");
    Ok(age)
}

pub fn tls(env: &Environment, native: &NativeFlags) -> Result<Option<ServerTls>> {
    let enabled = env.flag("GRPC_SERVER_USE_TLS")?;
    let go = |variable| env.get(variable).filter(|_| enabled);
    if enabled && go("GRPC_SERVER_TLS_CERT").and(go("GRPC_SERVER_TLS_KEY")).is_none() {
        bail!("GRPC_SERVER_USE_TLS needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY");
    }
    if go("GRPC_CLIENT_TLS_SAN").is_some() && go("GRPC_CLIENT_TLS_CACERT").is_none() {
        bail!("GRPC_CLIENT_TLS_SAN needs GRPC_CLIENT_TLS_CACERT");
    }

    let file = |flag, variable| native.get(flag).or(go(variable).map(PathBuf::from));
    let client_ca_file = file("tls_client_ca_file", "GRPC_CLIENT_TLS_CACERT");
    let go_names = go("GRPC_CLIENT_TLS_SAN").map(|list| list.split(',').map(Into::into).collect());
    let client_names = native.get_list("tls_client_san").or(go_names).unwrap_or_default();
    ensure!(
        client_names.is_empty() || client_ca_file.is_some(),
        "PENSTOCK_TLS_CLIENT_SAN needs PENSTOCK_TLS_CLIENT_CA_FILE"
    );
    let cert_file = file("tls_cert_file", "GRPC_SERVER_TLS_CERT");
    let key_file = file("tls_key_file", "GRPC_SERVER_TLS_KEY");
    match (cert_file, key_file) {
        (Some(cert_file), Some(key_file)) => {
            let identity = Identity { cert_file, key_file };
            Ok(Some(ServerTls { identity, client_ca_file, client_names }))
        }
        (None, None) if client_ca_file.is_none() => Ok(None),
        _ => bail!("TLS needs both PENSTOCK_TLS_CERT_FILE and PENSTOCK_TLS_KEY_FILE"),
    }
}
