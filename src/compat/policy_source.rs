//! Where the Go service takes its policy from: a directory, or a control plane.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use http::{HeaderMap, HeaderName};

use super::{Environment, NativeFlags, runtime::RuntimeDirectory};
use crate::{
    server::{PolicyFiles, PolicySource, XdsSettings},
    tls::{ClientTls, Identity},
};

/// Returns the policy's source. `base` comes from the native flags, and wins if they name a source.
pub fn settings(
    env: &Environment,
    native: &NativeFlags,
    base: PolicySource,
) -> Result<PolicySource> {
    let config_type = env.text("CONFIG_TYPE", "FILE");
    let is_native = native.is_set("config") || native.is_set("xds_addr");
    if is_native || config_type == "FILE" {
        ensure!(
            native.is_set("xds_cert_file") == native.is_set("xds_key_file"),
            "PENSTOCK_XDS_CERT_FILE and PENSTOCK_XDS_KEY_FILE need each other"
        );
    }
    let mut source = match &*config_type {
        _ if is_native => base,
        "FILE" => {
            let directory = RuntimeDirectory::new(env)?;
            PolicySource::Files(PolicyFiles::listed_by(move || directory.list()))
        }
        "GRPC_XDS_SOTW" => PolicySource::Xds(control_plane(env, native)?.into()),
        other => bail!("CONFIG_TYPE must be FILE or GRPC_XDS_SOTW, not {other:?}"),
    };
    // These have no native flag, so they also apply to a control plane that the native flags name.
    if let PolicySource::Xds(xds) = &mut source {
        xds.node_metadata = node_metadata(env);
        xds.headers = headers(env)?;
    }
    Ok(source)
}

fn control_plane(env: &Environment, native: &NativeFlags) -> Result<XdsSettings> {
    let url = env.text("CONFIG_GRPC_XDS_SERVER_URL", "localhost:18000");
    let address = url.trim_start_matches("dns:///").replace("unix://", "unix:");
    ensure!(!address.is_empty(), "CONFIG_GRPC_XDS_SERVER_URL is empty");
    let node_id = native.get("xds_node_id").or(env.get("CONFIG_GRPC_XDS_NODE_ID"));
    Ok(XdsSettings {
        address,
        node_id: node_id.unwrap_or("default".into()),
        node_metadata: Vec::new(),
        headers: HeaderMap::new(),
        tls: tls(env, native)?,
    })
}

fn tls(env: &Environment, native: &NativeFlags) -> Result<Option<ClientTls>> {
    let enabled = env.flag("CONFIG_GRPC_XDS_SERVER_USE_TLS")?;
    let go = |variable| env.get(variable).filter(|_| enabled);
    let file = |flag, variable| native.get(flag).or(go(variable).map(PathBuf::from));
    let cert_file = file("xds_cert_file", "CONFIG_GRPC_XDS_CLIENT_TLS_CERT");
    let key_file = file("xds_key_file", "CONFIG_GRPC_XDS_CLIENT_TLS_KEY");
    ensure!(
        cert_file.is_some() == key_file.is_some(),
        "CONFIG_GRPC_XDS_CLIENT_TLS_CERT and CONFIG_GRPC_XDS_CLIENT_TLS_KEY need each other, \
         as do PENSTOCK_XDS_CERT_FILE and PENSTOCK_XDS_KEY_FILE"
    );
    let tls = ClientTls {
        ca_file: file("xds_ca_file", "CONFIG_GRPC_XDS_SERVER_TLS_CACERT"),
        identity: Identity::from_files(cert_file, key_file),
        server_name: native.get("xds_server_name").or(go("CONFIG_GRPC_XDS_SERVER_TLS_SAN")),
        ..ClientTls::default()
    };
    if !native.get("xds_tls").unwrap_or(enabled) && !tls.is_given() {
        return Ok(None);
    }
    // Load the files now, so that an unreadable one fails at startup and not on each attempt to connect.
    tls.load()?;
    Ok(Some(tls))
}

fn node_metadata(env: &Environment) -> Vec<(String, String)> {
    let list = env.text("CONFIG_GRPC_XDS_NODE_METADATA", "");
    let pairs = list.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn headers(env: &Environment) -> Result<HeaderMap> {
    const VARIABLE: &str = "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS";
    let header = |(name, value): (String, String)| {
        Some((name.parse::<HeaderName>().ok()?, value.trim().parse().ok()?))
    };
    let headers = env.pairs(VARIABLE, ':')?.into_iter().map(header).collect::<Option<_>>();
    headers.with_context(|| format!("{VARIABLE} holds an invalid header"))
}
