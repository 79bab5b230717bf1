//! A reader's shell, in a copy of the checkout's examples. Free ports stand in for those of the manual.

use std::{
    collections::HashMap,
    env, fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use regex::{Captures, Regex};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::support::{
    envoy, penstock,
    postgres::{self, Postgres},
    process::{NEVER, Process, free_port, output_of, program, replace_file, span_text},
    project,
    windows::keep_clear_of_midnight,
};

/// 10000 is an amount too, so it counts only where it is clearly a port.
const PORTS: &str =
    r"\b(607[01]|6379|80[89][01]|900[01]|9090|9100|10002)\b|(?::|port_value: )(10000)\b";

const PROXY_FILES: [&str; 3] =
    ["deploy/envoy.yaml", "deploy/envoy-llm.yaml", "deploy/gate/Caddyfile"];

/// Runs `0.sh`, `1.sh` and so on as they appear. A reader pauses after starting a server, and so this waits
/// until each job listens.
const LOOP: &str = r#"
listens() {
  awk '$4 == "0A" { print "socket:[" $10 "]" }' /proc/net/tcp | grep -qFf - <(readlink /proc/$1/fd/*)
}
trap 'failures=1' ERR
for ((step = 0; ; step++)); do
  until [[ -e $STEPS/$step.sh ]]; do sleep 0.02; done
  failures=0
  source "$STEPS/$step.sh" >"$STEPS/$step.out" 2>&1
  outcome=$failures
  for job in $(jobs -pr); do
    until listens "$job" || [[ ! -e /proc/$job/exe ]]; do sleep 0.02; done
  done
  touch "$STEPS/$step.ended.$outcome"
done
"#;

/// The tests' own build takes the place of the one that cargo would make.
const CARGO: &str =
    r#"[ "$1" = run ] || exit 0; until [ "$1" = -- ]; do shift; done; shift; exec penstock "$@""#;

pub struct Shell {
    bash: Process,
    steps: usize,
    /// How many Penstock servers have been started.
    servers: usize,
    folder: Folder,
    _postgres: Option<Postgres>,
}

pub struct Ran {
    pub printed: String,
    pub has_succeeded: bool,
}

struct Folder {
    files: TempDir,
    ports: HashMap<String, u16>,
}

impl Folder {
    fn path(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    fn on_free_ports(&mut self, text: &str) -> String {
        let replace = |found: &Captures| {
            let port = found.get(1).or(found.get(2)).unwrap().as_str();
            let free = self.ports.entry(port.into()).or_insert_with(free_port);
            found[0].replace(port, &free.to_string())
        };
        Regex::new(PORTS).unwrap().replace_all(text, replace).into()
    }

    fn add_program(&self, name: &str, script: &str) {
        let path = self.path("steps").join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn prepare() -> Self {
        let mut folder = Self { files: TempDir::new().unwrap(), ports: HashMap::new() };
        let mut copy = Command::new("cp");
        copy.arg("-r").args(["config", "deploy"].map(project)).arg(folder.files.path());
        assert!(output_of(&mut copy).status.success());
        for name in PROXY_FILES {
            let text = folder.on_free_ports(&fs::read_to_string(project(name)).unwrap());
            let patient = envoy::without_timeouts(&text).replace("timeout 2s", "timeout 600s");
            fs::write(folder.path(name), patient.replace("timeout=2s", "timeout=600s")).unwrap();
        }
        fs::create_dir(folder.path("steps")).unwrap();
        let search_path = env::var("PATH").unwrap();
        for (name, real, flags) in [
            ("penstock", penstock::command(), ""),
            ("envoy", envoy::command(), "--disable-hot-restart --concurrency 1"),
            ("redis-server", program("REDIS_SERVER", "redis-server"), ""),
            ("psql", postgres::program("psql"), ""),
        ] {
            let real = real.get_program().display();
            folder.add_program(name, &format!("PATH='{search_path}' exec '{real}' \"$@\" {flags}"));
        }
        folder.add_program("cargo", CARGO);
        folder
    }
}

impl Shell {
    pub fn start(needs_postgres: bool) -> Self {
        keep_clear_of_midnight();
        let (mut folder, postgres) = (Folder::prepare(), needs_postgres.then(Postgres::start));
        let (mut bash, steps) = (Command::new("bash"), folder.path("steps"));
        bash.args(["-c", LOOP]).current_dir(&folder.files).process_group(0).env_clear();
        bash.env("PATH", format!("{}:{}", steps.display(), env::var("PATH").unwrap()));
        bash.env("STEPS", &steps).env("HOME", &steps);
        bash.envs(postgres.as_ref().map(|postgres| ("DATABASE_URL", postgres.url())));
        for (name, value) in [
            ("PENSTOCK_ADMIN_ADDR", "127.0.0.1:6070"),
            ("PENSTOCK_GRPC_ADDR", "127.0.0.1:8081"),
            ("PENSTOCK_HTTP_ADDR", "127.0.0.1:8080"),
            ("PENSTOCK_DRAIN_DELAY", "0"),
            ("PENSTOCK_STORE_TIMEOUT", &span_text(NEVER)),
        ] {
            bash.env(name, folder.on_free_ports(value));
        }
        let bash = Process::spawn(&mut bash, &steps.join("bash.log"));
        Self { bash, steps: 0, servers: 0, folder, _postgres: postgres }
    }

    pub fn save(&mut self, name: &str, text: &str) {
        fs::write(self.folder.path(name), self.folder.on_free_ports(text)).unwrap();
    }

    pub fn run(&mut self, script: &str) -> Ran {
        let (steps, step) = (self.folder.path("steps"), self.steps);
        let read = |step: usize| fs::read_to_string(steps.join(format!("{step}.out"))).unwrap();
        replace_file(steps.join(format!("{step}.sh")), self.folder.on_free_ports(script));
        self.steps += 1;
        let has_ended = |outcome: &u8| steps.join(format!("{step}.ended.{outcome}")).exists();
        let outcome = self.bash.wait_until(|_| [0, 1].into_iter().find(has_ended));
        self.servers +=
            Regex::new(r"(penstock|--) (serve|ratelimit) ").unwrap().find_iter(script).count();
        let logs = || (0..=step).map(read).collect::<String>();
        let servers = self.servers;
        self.bash.wait_until(|_| {
            assert!(
                !read(step).starts_with("error: ") || !script.contains(" &\n"),
                "{}",
                read(step)
            );
            (logs().matches(" serving ").count() == servers).then_some(())
        });
        let printed = self.folder.ports.iter().fold(read(step), |text, (usual, free)| {
            text.replace(&format!(":{free}"), &format!(":{usual}"))
        });
        Ran { printed, has_succeeded: outcome == 0 }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let group = Pid::from_raw(self.bash.id() as i32).unwrap();
        kill_process_group(group, Signal::KILL).ok();
    }
}
