//! Penstock, a global rate-limit service. Imports point left only:
//!
//! `files, time, proto, tls <- net <- algorithm <- policy <- telemetry <- store <- limiter <- fleet <- api <- server <- compat, simulate <- cli`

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

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::run()
}
