//! The Go client.

use std::{fs, path::Path, process::Command};

use tempfile::TempDir;

use super::{
    Examples,
    driver::Program,
    run,
    scenario::{Steps, Stores, run_all},
};
use crate::support::project;

fn go(directory: &Path, arguments: &str) -> Command {
    let mut go = Command::new("go");
    // Without the folder's path in them, the compiled packages are cached from run to run.
    go.current_dir(directory)
        .env("GOFLAGS", "-trimpath -buildvcs=false")
        .args(arguments.split(' '));
    go
}

#[test]
fn its_module_runs_its_examples() {
    let (files, examples) = (TempDir::new().unwrap(), Examples::start());
    let (module, app) = (files.path().join("module"), files.path().join("app"));
    run(Command::new("cp").arg("-r").arg(project("clients/go")).arg(&module));
    let readme = module.join("README.md");
    for (name, code) in ["logins", "reserving"].into_iter().zip(examples.read(&readme, "go")) {
        fs::create_dir_all(app.join(name)).unwrap();
        fs::write(app.join(name).join("main.go"), code).unwrap();
    }
    run(&mut go(&app, "mod init app"));
    let install =
        examples.read(&readme, "sh")[0].replace("PATH/clients/go", module.to_str().unwrap());
    run(Command::new("sh").current_dir(&app).args(["-ec", &install]));
    run(&mut go(&app, "build -o bin/ ./..."));
    let mut logins = examples.try_logins(&mut Command::new(app.join("bin/logins")), &app);
    examples.try_reserving(&mut logins, || drop(run(&mut Command::new(app.join("bin/reserving")))));
}

#[test]
fn it_passes_the_scenarios_and_its_own_tests() {
    let (files, stores, source) = (TempDir::new().unwrap(), Stores::start(), project("clients/go"));
    let driver = files.path().join("driver");
    run(go(&source, "build -o").arg(&driver).arg("./internal/driver"));
    run_all(&stores, Steps::All, || Program::start(&mut Command::new(&driver)));
    let server = stores.serve(&[]);
    run(go(&source, "test -count=1 -vet=off .").env("PENSTOCK_GRPC_ADDR", server.address("grpc")));
}
