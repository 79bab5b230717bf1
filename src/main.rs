//! Penstock, a global rate-limit service. `docs/architecture.md` says what each module does, and which may
//! import which.

mod access;
mod algorithm;
mod api;
mod background;
mod cli;
mod compat;
mod features;
mod files;
mod fleet;
mod limiter;
mod net;
mod policy;
mod proto;
mod server;
mod sharded;
mod simulate;
mod store;
mod telemetry;
mod time;
mod tls;
mod wildcard;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::run()
}
