//! The four clients. Each is packaged, installed outside the checkout, runs its README's example, and
//! passes the scenarios in `clients/scenarios`.

mod driver;
mod go;
mod python;
mod relay;
mod rust;
mod scenario;
mod typescript;

use std::{fs, net::TcpStream, path::Path, process::Command};

use crate::support::{
    client,
    penstock::Penstock,
    process::{Process, free_port},
    project,
};

/// It may take minutes.
#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [said, complaints] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}\n{said}\n{complaints}");
    said.into_owned()
}

/// The server that the READMEs' examples call, and the address on which they listen.
struct Examples {
    server: Penstock,
    address: String,
}

impl Examples {
    fn start() -> Self {
        Self {
            server: Penstock::serve(&project("config"), &[]),
            address: format!("127.0.0.1:{}", free_port()),
        }
    }

    /// A README's examples in one language.
    fn read(&self, readme: &Path, language: &str) -> Vec<String> {
        let (readme, start) = (fs::read_to_string(readme).unwrap(), format!("```{language}\n"));
        let port = self.address.rsplit(':').next().unwrap();
        let code = |block: &str| {
            let code = block.split("```").next().unwrap();
            let code = code.replace("127.0.0.1:8081", self.server.address("grpc"));
            code.replace("127.0.0.1:3000", &self.address).replace("(3000", &format!("({port}"))
        };
        readme.split(&start).skip(1).map(code).collect()
    }

    /// Starts an example that limits `/login/ACCOUNT`, and is denied by it.
    fn try_logins(&self, command: &mut Command, files: &Path) -> Process {
        let mut app = Process::spawn(command.current_dir(files), &files.join("app.log"));
        app.wait_until(|_| TcpStream::connect(&self.address).ok());
        // The examples keep the usual deadline, and allow what a starved server does not answer in time.
        let denied = app.wait_until(|_| {
            Some(client::get(&self.address, "/login/ada", &[])).filter(|reply| reply.status != 200)
        });
        assert_eq!((denied.status, &denied.json()["violated-policies"][0]), (429, &"login".into()));
        assert!((700..=900).contains(&denied.header("retry-after").parse::<u32>().unwrap()));
        app
    }

    /// Runs `ask`, which reserves 500 and settles at 42, until the server has seen that.
    fn try_reserving(&self, app: &mut Process, mut ask: impl FnMut()) {
        app.wait_until(|_| {
            ask();
            let returned = self.server.metric(r#"penstock_cost_returned_total{domain="agents""#);
            (returned > 0.0).then(|| assert_eq!(returned % (500.0 - 42.0), 0.0))
        });
    }

    fn ask(&self) {
        assert_eq!(client::get(&self.address, "/ask/s", &[]).status, 200);
    }
}
