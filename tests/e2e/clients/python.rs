//! The Python client.

use std::{fs, process::Command};

use tempfile::TempDir;

use super::{
    Examples,
    driver::Program,
    run,
    scenario::{Steps, Stores, run_all},
};
use crate::support::project;

/// Beside the client's own dependencies.
const TOOLS: [&str; 4] = ["fastapi==0.168.5", "uvicorn==0.58.0", "pytest==9.2.0", "httpx==0.28.1"];

#[test]
fn its_package_runs_its_example_and_passes_the_scenarios_and_its_own_tests() {
    let (files, examples, source) =
        (TempDir::new().unwrap(), Examples::start(), project("clients/python"));
    let files = files.path();
    let python = |arguments: &str| {
        let mut python = Command::new("python3");
        python.current_dir(files).args(arguments.split(' '));
        python
            .env("PYTHONPATH", files.join("site"))
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env("no_grpc_proxy", "127.0.0.1");
        python
    };
    run(python("-m pip install --quiet --target site").arg(&source).args(TOOLS));
    assert!(files.join("site/penstock_client/py.typed").exists());
    fs::write(files.join("app.py"), &examples.read(&source.join("README.md"), "python")[0])
        .unwrap();
    let port = examples.address.rsplit(':').next().unwrap();
    let mut app = examples.try_logins(python("-m uvicorn app:app --port").arg(port), files);
    examples.try_reserving(&mut app, || examples.ask());

    fs::copy(source.join("tests/driver.py"), files.join("driver.py")).unwrap();
    std::thread::scope(|scope| {
        for (steps, client) in
            [(Steps::All, "driver.py asyncio"), (Steps::Blocking, "driver.py threads")]
        {
            scope.spawn(move || {
                run_all(&Stores::start(), steps, || Program::start(&mut python(client)))
            });
        }
    });
    let stores = Stores::start();
    let server = stores.serve(&[]);
    let mut tests = python("-m pytest -q -p no:cacheprovider");
    tests
        .env("PENSTOCK_GRPC_ADDR", server.address("grpc"))
        .env("PENSTOCK_PID", server.process.id().to_string());
    run(tests.arg(source.join("tests")));
}
