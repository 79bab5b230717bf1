//! Compiles the service's proto without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=limiter.proto");
    let files = protox::compile(["limiter.proto"], ["."])?;
    Ok(tonic_prost_build::configure().build_server(false).compile_fds(files)?)
}
