//! The Rust client.

mod driver;

use std::{fs, path::Path, process::Command, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use http_body_util::Empty;
use penstock_client::{Call, Client, LimitLayer, WhenAway};
use tempfile::{NamedTempFile, TempDir};
use tower::{BoxError, Layer, ServiceExt, service_fn, timeout::error::Elapsed};

use super::{
    Examples, run,
    scenario::{Steps, Stores, run_all},
};
use crate::support::{penstock::Penstock, process::NEVER, project};

const RULES: &str = "- { key: slots, rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, adaptive: { latency: 50m } } }";

fn client_of(server: &Penstock) -> Client {
    Client::builder([server.address("grpc")], WhenAway::Closed).timeout(NEVER).build().unwrap()
}

fn call(value: &str) -> Call {
    Call::new("test").descriptor([("slots", value)])
}

#[test]
fn its_package_runs_its_example() {
    let (files, examples) = (TempDir::new().unwrap(), Examples::start());
    let files = files.path();
    // The tests' own, so that what they have compiled is not compiled again.
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let cargo = |directory: &Path, arguments: &str| {
        run(Command::new(env!("CARGO"))
            .current_dir(directory)
            .env("CARGO_TARGET_DIR", target)
            .args(arguments.split(' ')));
    };
    cargo(&project(""), "package --package penstock-client --locked --no-verify --allow-dirty");
    let name = format!("penstock-client-{}", env!("CARGO_PKG_VERSION"));
    run(Command::new("tar")
        .current_dir(files)
        // With the present time, or Cargo would take an earlier build of the package for current.
        .arg("xmf")
        .arg(target.join(format!("package/{name}.crate"))));

    let manifest = format!(
        "[package]\nname = 'client-example'\nedition = '2024'\n\
         [dependencies]\npenstock-client = {{ path = '{name}' }}\naxum = '0.8'\ntokio = {{ version = '1', features = ['rt-multi-thread'] }}\n\
         [profile.dev]\ndebug = false\n"
    );
    fs::write(files.join("Cargo.toml"), manifest).unwrap();
    fs::copy(project("Cargo.lock"), files.join("Cargo.lock")).unwrap();
    fs::create_dir(files.join("src")).unwrap();
    fs::write(
        files.join("src/main.rs"),
        &examples.read(&files.join(name).join("README.md"), "rust,ignore")[0],
    )
    .unwrap();
    cargo(files, "build");
    let mut app =
        examples.try_logins(&mut Command::new(target.join("debug/client-example")), files);
    examples.try_reserving(&mut app, || examples.ask());
}

#[test]
fn it_passes_the_scenarios() {
    run_all(&Stores::start(), Steps::All, || Box::new(driver::InProcess::start()));
}

#[tokio::test]
async fn a_check_that_is_dropped_before_it_is_sent_leaves_no_slot_taken() {
    let server = Penstock::start(RULES, &[]);
    let client = client_of(&server);
    assert!(client.check(&call("a")).now_or_never().is_none());
    client.flush().await;
    assert_eq!(server.metric(r#"penstock_settles_total{result="settled"}"#), 1.0);
    assert!(
        Client::builder([server.address("grpc")], WhenAway::Open)
            .timeout(Duration::ZERO)
            .build()
            .is_err()
    );
}

#[tokio::test]
async fn the_layer_takes_an_inner_timeout_for_overload_and_no_other_error() {
    let server = Penstock::start(RULES, &[]);
    let client = client_of(&server);
    let layer = LimitLayer::new(client.clone(), |request| request.uri.query().map(call));
    for (ending, limit) in [("other", 9), ("elapsed", 8), ("io", 8), ("408", 8)] {
        // Each call ends only when all eight have their slots.
        let all_in = Arc::new(tokio::sync::Barrier::new(8));
        let service = layer.layer(service_fn(move |_: http::Request<()>| {
            let all_in = all_in.clone();
            async move {
                all_in.wait().await;
                match ending {
                    "408" => Ok(http::Response::builder()
                        .status(408)
                        .body(Empty::<Bytes>::new())
                        .unwrap()),
                    "elapsed" => Err(BoxError::from(Elapsed::new())),
                    "io" => Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into()),
                    _ => Err("the database has refused".into()),
                }
            }
        }));
        let get = |()| {
            service.clone().oneshot(http::Request::get(format!("/?{ending}")).body(()).unwrap())
        };
        for _ in 0..4 {
            drop(join_all([(); 8].map(get)).await);
            client.flush().await;
        }
        assert_eq!(server.left(&format!("slots={ending}")), limit, "{ending}");
    }
}

#[test]
fn a_settle_that_the_runtime_s_end_cuts_off_is_logged() {
    let (server, log) = (Penstock::start(RULES, &[]), NamedTempFile::new().unwrap());
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap()));
    let _logging = tracing::subscriber::set_default(subscriber.finish());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        client_of(&server).check(&call("a")).await.unwrap().reservation.usage.cost = Some(77)
    });
    drop(runtime);
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("the runtime ended") && log.contains("Some(77)"), "{log}");
}
