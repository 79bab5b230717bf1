//! The TypeScript client.

use std::{fs, process::Command};

use tempfile::TempDir;

use super::{
    Examples,
    driver::Program,
    run,
    scenario::{Steps, Stores, run_all},
};
use crate::support::project;

#[test]
fn its_package_runs_its_examples_and_passes_the_scenarios_and_its_own_tests() {
    let (files, examples, source) =
        (TempDir::new().unwrap(), Examples::start(), project("clients/typescript"));
    let files = files.path();
    let program = |name: &str, arguments: &str| {
        let mut program = Command::new(name);
        program.current_dir(files).args(arguments.split(' '));
        program
    };
    let package = run(program("npm", "pack --silent").arg(&source));
    fs::write(files.join("package.json"), r#"{ "type": "module" }"#).unwrap();
    let tools = "express@5.3.0 @types/express@5.0.6 @types/node@20.19.43";
    run(&mut program(
        "npm",
        &format!("install --silent --no-audit --no-fund ./{} {tools}", package.trim()),
    ));

    let readme = files.join("node_modules/penstock-client/README.md");
    for (name, code) in ["logins.ts", "reserving.ts"].into_iter().zip(examples.read(&readme, "ts"))
    {
        fs::write(files.join(name), code).unwrap();
    }
    for name in ["driver.ts", "client.test.ts"] {
        fs::copy(source.join("test").join(name), files.join(name)).unwrap();
    }
    let options =
        "--strict --target es2022 --module nodenext --lib es2023,esnext.disposable --types node";
    let tsc = source.join("node_modules/.bin/tsc");
    run(&mut program(
        tsc.to_str().unwrap(),
        &format!("{options} logins.ts reserving.ts driver.ts client.test.ts"),
    ));
    let mut logins = examples.try_logins(&mut program("node", "logins.js"), files);
    examples.try_reserving(&mut logins, || drop(run(&mut program("node", "reserving.js"))));

    let stores = Stores::start();
    run_all(&stores, Steps::All, || Program::start(&mut program("node", "driver.js")));
    let server = stores.serve(&[]);
    run(program("node", "--test client.test.js").env("PENSTOCK_GRPC_ADDR", server.address("grpc")));
}
