//! Compiles the protos without `protoc`, and expands the `--include` lines of the Lua scripts.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
};

use prost::Message;
use prost_types::{DescriptorProto, field_descriptor_proto::Type};

const PROTOS: &[&str] = &[
    "envoy/service/ratelimit/v3/rls.proto",
    "envoy/service/discovery/v3/ads.proto",
    "ratelimit/config/ratelimit/v3/rls_conf.proto",
    "penstock/v1/admin.proto",
    "penstock/v1/limiter.proto",
    "penstock/v1/stored.proto",
];

/// Callers put bytes that are not UTF-8 in these messages, and a call that cannot be decoded is a
/// call that Envoy lets through.
const UNCHECKED_TEXT: &[&str] = &["RateLimitRequest", "CheckRequest", "Entry"];

/// Each Lua file directly in this folder is a whole script.
const SCRIPTS: &str = "src/store/redis/scripts";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    expand_scripts(&out.join("scripts"))?;
    let mut files = protox::compile(PROTOS, ["proto"])?;

    // Reflection and JSON keep `string`, so that people type text rather than base64.
    fs::write(out.join("descriptors.bin"), files.encode_to_vec())?;
    files.file.iter_mut().flat_map(|file| &mut file.message_type).for_each(read_text_as_bytes);

    let mut with_names = tonic_prost_build::Config::new();
    with_names.enable_type_names();
    tonic_prost_build::configure()
        .codec_path("crate::proto::Codec")
        .bytes(".")
        .include_file("server.rs")
        .compile_fds_with_config(files.clone(), with_names)?;

    // For the tests, which play the other side.
    let client = out.join("client");
    fs::create_dir_all(&client)?;
    tonic_prost_build::configure().out_dir(client).include_file("client.rs").compile_fds(files)?;
    Ok(())
}

fn read_text_as_bytes(message: &mut DescriptorProto) {
    if UNCHECKED_TEXT.contains(&message.name()) {
        for field in message.field.iter_mut().filter(|field| field.r#type() == Type::String) {
            field.set_type(Type::Bytes);
        }
    }
    message.nested_type.iter_mut().for_each(read_text_as_bytes);
}

fn expand_scripts(out: &Path) -> Result<(), Box<dyn Error>> {
    fs::create_dir_all(out)?;
    for entry in fs::read_dir(SCRIPTS)? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "lua") {
            fs::write(out.join(entry.file_name()), expanded(&entry.path())?)?;
        }
    }
    println!("cargo:rerun-if-changed={SCRIPTS}");
    Ok(())
}

/// A line `--include PATH` is replaced by that file. The path is relative to the file that has the line.
fn expanded(file: &Path) -> Result<String, Box<dyn Error>> {
    println!("cargo:rerun-if-changed={}", file.display());
    let source =
        fs::read_to_string(file).map_err(|error| format!("{}: {error}", file.display()))?;
    let line = |line: &str| match line.trim().strip_prefix("--include ") {
        Some(included) => expanded(&file.with_file_name(included)),
        None => Ok(format!("{line}\n")),
    };
    source.lines().map(line).collect()
}
