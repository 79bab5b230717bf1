//! Each client, built as a package and installed outside the checkout, runs its README's example.

use std::{fs, net::TcpStream, path::Path, process::Command};

use tempfile::TempDir;

use crate::support::{
    certificates::Authority,
    client,
    penstock::{Penstock, command},
    postgres::Postgres,
    process::{Process, free_port},
    project,
    redis::Redis,
};

/// Beside the client's own dependencies.
const PYTHON_TOOLS: [&str; 3] = ["fastapi==0.168.5", "uvicorn==0.58.0", "pytest==9.2.0"];

/// It may take minutes.
#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().unwrap();
    let [said, complaints] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}\n{said}\n{complaints}");
    eprintln!("{said}");
}

/// The README's example in this language, calling `server` and listening on `address`.
fn example(readme: &Path, language: &str, server: &Penstock, address: &str) -> String {
    let readme = fs::read_to_string(readme).unwrap();
    let (_, block) = readme.split_once(&format!("```{language}\n")).unwrap();
    let code = block.split("```").next().unwrap();
    code.replace("127.0.0.1:8081", server.address("grpc")).replace("127.0.0.1:3000", address)
}

/// Both examples have the same routes.
fn try_example(command: &mut Command, files: &Path, address: &str, server: &Penstock) {
    let mut app = Process::spawn(command.current_dir(files), &files.join("app.log"));
    app.wait_until(|_| TcpStream::connect(address).ok());
    // The examples keep the usual deadline, and allow what a starved server does not answer in time.
    let denied = app.wait_until(|_| {
        Some(client::get(address, "/login/ada", &[])).filter(|reply| reply.status != 200)
    });
    assert_eq!((denied.status, &denied.json()["violated-policies"][0]), (429, &"login".into()));
    assert!((700..=900).contains(&denied.header("retry-after").parse::<u32>().unwrap()));
    app.wait_until(|_| {
        assert_eq!(client::get(address, "/ask/s", &[]).status, 200);
        let returned = server.metric(r#"penstock_cost_returned_total{domain="agents""#);
        (returned > 0.0).then(|| assert_eq!(returned % (500.0 - 42.0), 0.0))
    });
}

#[test]
fn the_rust_package_runs_its_example() {
    let (files, server) = (TempDir::new().unwrap(), Penstock::serve(&project("config"), &[]));
    let (files, address) = (files.path(), format!("127.0.0.1:{}", free_port()));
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
        example(&files.join(name).join("README.md"), "rust,ignore", &server, &address),
    )
    .unwrap();
    cargo(files, "build");
    try_example(&mut Command::new(target.join("debug/client-example")), files, &address, &server);
}

#[test]
fn the_python_package_runs_its_example_and_passes_its_tests() {
    let (files, server) = (TempDir::new().unwrap(), Penstock::serve(&project("config"), &[]));
    let (files, port) = (files.path(), free_port().to_string());
    let (source, address) = (project("clients/python"), format!("127.0.0.1:{port}"));
    let python = |arguments: &str| {
        let mut python = Command::new("python3");
        python.current_dir(files).arg("-m").args(arguments.split(' '));
        python
            .env("PYTHONPATH", files.join("site"))
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env("no_grpc_proxy", "127.0.0.1");
        python
    };
    run(python("pip install --quiet --target site").arg(&source).args(PYTHON_TOOLS));
    assert!(files.join("site/penstock_client/py.typed").exists());
    fs::write(
        files.join("app.py"),
        example(&source.join("README.md"), "python", &server, &address),
    )
    .unwrap();
    try_example(python("uvicorn app:app --port").arg(port), files, &address, &server);

    let authority = Authority::new();
    let (own, caller) = (authority.issue("127.0.0.1"), authority.issue("caller"));
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let mut tests = python("pytest -q -s -p no:cacheprovider");
    tests.env("REDIS_PORT", redis.port.to_string()).env("POSTGRES_URL", postgres.url());
    tests.arg(source.join("tests")).env("PENSTOCK", command().get_program());
    tests.envs([("CA", authority.cert()), ("SERVER_CERT", own.cert), ("SERVER_KEY", own.key)]);
    run(tests.envs([("CLIENT_CERT", caller.cert), ("CLIENT_KEY", caller.key)]));
}
