//! The servers of a scenario. Each is started when it is first named.

use std::{collections::BTreeMap, fs};

use serde_json::{Value as Json, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    clients::relay::Relay,
    support::{
        certificates::{Authority, Issued},
        client::check_body,
        penstock::Penstock,
        postgres::Postgres,
        process::{Signal, free_port},
        project,
        redis::Redis,
    },
};

/// What all of one client's scenarios share.
pub struct Stores {
    redis: Redis,
    postgres: Postgres,
    ca: String,
    certificates: [Issued; 2],
    files: TempDir,
    _authority: Authority,
}

impl Stores {
    pub fn start() -> Self {
        let (authority, files) = (Authority::new(), TempDir::new().unwrap());
        fs::write(files.path().join("token"), "open-sesame").unwrap();
        fs::write(
            files.path().join("callers"),
            "- { token_file: token, domains: [test], may: [check] }",
        )
        .unwrap();
        let (ca, certificates) =
            (authority.cert(), ["127.0.0.1", "caller"].map(|name| authority.issue(name)));
        Self {
            redis: Redis::start(),
            postgres: Postgres::start(),
            ca,
            certificates,
            files,
            _authority: authority,
        }
    }

    /// Starts a replica on the scenarios' policy.
    pub fn serve(&self, flags: &[String]) -> Penstock {
        let mut all = vec![
            format!("--redis={}", self.redis.url()),
            format!("--store=ledger={}", self.postgres.url()),
            format!("--store=away=redis://127.0.0.1:{}", free_port()),
        ];
        all.extend(flags.iter().map(|flag| {
            flag.replace("$SERVER_CERT", &self.certificates[0].cert)
                .replace("$SERVER_KEY", &self.certificates[0].key)
                .replace("$CALLERS", self.files.path().join("callers").to_str().unwrap())
                .replace("$CA", &self.ca)
        }));
        Penstock::serve(
            &project("clients/scenarios/policy.yaml"),
            &Vec::from_iter(all.iter().map(String::as_str)),
        )
    }

    pub(super) fn client_tls(&self) -> Json {
        json!({ "ca": self.ca, "cert": self.certificates[1].cert, "key": self.certificates[1].key })
    }
}

pub struct Stage<'a> {
    pub stores: &'a Stores,
    /// The value of every descriptor.
    pub owner: String,
    flags: &'a [String],
    replicas: BTreeMap<String, Penstock>,
    relay: Option<(Relay, Runtime)>,
}

impl<'a> Stage<'a> {
    pub fn new(stores: &'a Stores, flags: &'a [String]) -> Self {
        let owner = format!("owner-{:x}", fastrand::u64(..));
        Self { stores, owner, flags, replicas: BTreeMap::new(), relay: None }
    }

    fn replica(&mut self, name: &str) -> &mut Penstock {
        self.replicas.entry(name.into()).or_insert_with(|| self.stores.serve(self.flags))
    }

    fn relay(&mut self) -> &Relay {
        let target = self.address("a");
        let start = || {
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()
                .unwrap();
            (runtime.block_on(Relay::start(&target)), runtime)
        };
        &self.relay.get_or_insert_with(start).0
    }

    /// Any name but those of the stage is an address already.
    pub fn address(&mut self, name: &str) -> String {
        match name {
            "a" | "b" => self.replica(name).address("grpc").into(),
            "relay" => self.relay().address.clone(),
            address => address.into(),
        }
    }

    pub fn signal(&mut self, name: &str, signal: Signal) {
        self.replica(name).process.signal(signal);
    }

    pub fn kill(&mut self, name: &str) {
        self.replica(name).process.kill();
    }

    pub fn lose(&mut self, replies: u64) -> Result<(), String> {
        self.check_all_lost()?;
        self.relay().lose(replies as u32);
        Ok(())
    }

    pub fn check_all_lost(&self) -> Result<(), String> {
        let has_lost_all = self.relay.as_ref().is_none_or(|(relay, _)| relay.has_lost_all());
        has_lost_all.then_some(()).ok_or("the relay still has replies to lose".into())
    }

    pub fn pause_redis(&self, seconds: f64) {
        self.stores.redis.run::<()>(&format!("CLIENT PAUSE {}", seconds * 1e3));
    }

    /// Reads a field of a key's limit without the client. A degraded answer gives a figure that nobody expects.
    pub fn figure(&mut self, key: &str, field: &str) -> u64 {
        let body = check_body("test", &format!("{key}={}*0", self.owner));
        let answer = self.replica("a").post("/v1/check", body).json();
        let figure = answer["limits"][0][field].as_str().unwrap().parse().unwrap();
        if answer["degraded"] == true { u64::MAX } else { figure }
    }
}
