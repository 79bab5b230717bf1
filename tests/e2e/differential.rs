//! Drop-in mode beside envoyproxy/ratelimit itself, whose binary `GO_RATELIMIT` names.
//!
//! Whatever is set aside before two answers are compared is listed in docs/migrating.md.

mod generate;
mod statsd;
mod swap;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fmt::Debug,
    fs,
    net::TcpStream,
    process::Command,
    time::{Duration, SystemTime},
};

use fastrand::Rng;

use self::statsd::Statsd;
use crate::support::{
    client::{
        Grpc, RateLimitRequest, RateLimitResponse,
        wire::envoy::service::ratelimit::v3::rate_limit_response::Code,
    },
    drop_in::{DropIn, Launch},
    penstock,
    process::Signal,
    redis::Redis,
};

const CALLS: usize = 500;
/// Penstock keeps a counter for ten seconds after its window.
const LONGEST_RUN_SECONDS: u64 = 8;

/// From its denial cache Penstock gives a call's other budgets as they were up to a second ago. So with
/// the cache on, their figures are left out.
const NO_CACHE: &str = "PENSTOCK_DENIAL_CACHE_SIZE=0";
const FROM_FIGURES: [&str; 4] = [".within_limit", ".near_limit", ".over_limit", ".shadow_mode"];

const VARIABLES: [&str; 12] = [
    "",
    "LIMIT_RESPONSE_HEADERS_ENABLED=true",
    "RESPONSE_DYNAMIC_METADATA=true",
    "SHADOW_MODE=true LIMIT_RESPONSE_HEADERS_ENABLED=true",
    "QUOTA_MODE=true LIMIT_RESPONSE_HEADERS_ENABLED=true RESPONSE_DYNAMIC_METADATA=true",
    "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT=true",
    "CACHE_KEY_PREFIX=edge: NEAR_LIMIT_RATIO=0.5",
    "REDIS_PERSECOND=true",
    "MERGE_DOMAIN_CONFIG=true RUNTIME_WATCH_ROOT=false",
    "EXTRA_TAGS=zone:a.b,env:prod REDIS_PIPELINE_WINDOW=150us",
    "LIMIT_RESPONSE_HEADERS_ENABLED=1 LIMIT_LIMIT_HEADER=x-max LIMIT_REMAINING_HEADER=x-left LIMIT_RESET_HEADER=x-in",
    "SHADOW_MODE=true QUOTA_MODE=true RESPONSE_DYNAMIC_METADATA=true NEAR_LIMIT_RATIO=1",
];

fn go_command() -> Command {
    let path = env::var_os("GO_RATELIMIT").expect("GO_RATELIMIT names the Go service's binary");
    Command::new(fs::canonicalize(path).unwrap())
}

fn penstock_command() -> Command {
    let mut command = penstock::command();
    command.arg("ratelimit");
    command
}

/// The Go service opens its gRPC port apart from its HTTP one.
fn start(launch: Launch, command: Command) -> DropIn {
    let mut service = launch.start_as(command);
    let port = service.launch.port("GRPC_PORT");
    service.process.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).ok());
    service
}

/// One service, with stores and a sink of its own.
struct Side {
    service: DropIn,
    client: Grpc,
    /// The main one, and the one for limits of a second.
    stores: [Redis; 2],
    statsd: Statsd,
    has_cache: bool,
}

impl Side {
    async fn start(command: Command, variables: &str, files: &[String]) -> Self {
        let (stores, statsd) = ([Redis::start(), Redis::start()], Statsd::start());
        // The jitter keeps the Go service's counters until they have been compared.
        let variables = format!(
            "{variables} REDIS_PERSECOND_SOCKET_TYPE=tcp REDIS_PERSECOND_URL={} USE_STATSD=true \
             STATSD_HOST=127.0.0.1 STATSD_PORT={} STATS_FLUSH_INTERVAL=50ms \
             EXPIRATION_JITTER_MAX_SECONDS=1000000000",
            stores[1].address(),
            statsd.port
        );
        let launch = Launch::new(&stores[0], &variables);
        for (number, text) in files.iter().enumerate() {
            launch.write(&format!("data/ratelimit/config/{number}.yaml"), text);
        }
        let service = start(launch, command);
        let has_cache = !variables.contains(NO_CACHE);
        Self { client: service.grpc().await, service, stores, statsd, has_cache }
    }

    /// Empty for a refusal: the two give different codes.
    async fn answer(&self, call: &RateLimitRequest) -> BTreeMap<String, String> {
        let Ok(answer) = self.client.send(call.clone()).await else { return BTreeMap::new() };
        let is_over = answer.statuses.iter().any(|status| status.code() == Code::OverLimit);
        if self.has_cache && is_over && answer.statuses.len() > 1 {
            return parts_of(RateLimitResponse {
                overall_code: answer.overall_code,
                ..Default::default()
            });
        }
        parts_of(answer)
    }

    /// Its statistics and its counters in Redis, by name.
    async fn finish(mut self, signal: Signal) -> BTreeMap<String, u64> {
        let mut figures = self.statsd.totals(&self.client).await;
        figures.retain(|name, _| {
            !(self.has_cache && FROM_FIGURES.iter().any(|stat| name.contains(stat)))
        });
        self.service.process.signal(signal);
        self.service.process.wait();
        for (number, store) in self.stores.iter().enumerate() {
            let mut connection =
                redis::Client::open(store.url()).unwrap().get_connection().unwrap();
            for key in store.budget_keys() {
                let count = redis::Cmd::get(&key).query(&mut connection).unwrap();
                figures.insert(format!("Redis {number}: {key}"), count);
            }
        }
        figures.retain(|_, count| *count > 0);
        figures
    }
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

enum Comparison {
    Same,
    Differs(String),
    /// A window may have ended between the two answers to a call, which proves nothing.
    TooSlow,
}

/// An answer in parts, so that a difference can be shown alone.
fn parts_of(mut answer: RateLimitResponse) -> BTreeMap<String, String> {
    let statuses = (0..).zip(std::mem::take(&mut answer.statuses));
    let mut parts: BTreeMap<_, _> = statuses
        .map(|(number, status)| (format!("status {number}"), format!("{status:?}")))
        .collect();
    for (key, value) in answer.dynamic_metadata.take().unwrap_or_default().fields {
        // Go's protobuf library prints an override with one space or two, by the build.
        parts.insert(format!("metadata {key}"), format!("{value:?}").replace("  ", " "));
    }
    parts.insert("the rest".into(), format!("{answer:?}"));
    parts
}

fn differences<T: PartialEq + Debug>(
    go: &BTreeMap<String, T>,
    own: &BTreeMap<String, T>,
) -> String {
    let names: BTreeSet<_> = go.keys().chain(own.keys()).collect();
    let differing = names.into_iter().filter(|name| go.get(*name) != own.get(*name));
    differing
        .map(|name| format!("{name}\n    Go: {:?}\n  ours: {:?}\n", go.get(name), own.get(name)))
        .collect()
}

async fn compare(policy: &generate::Policy, variables: &str, mut rng: Rng) -> Comparison {
    let go = Side::start(go_command(), variables, &policy.files).await;
    let own = Side::start(penstock_command(), variables, &policy.files).await;
    let started = since_epoch().as_secs();
    for number in 0..CALLS {
        let call = policy.call(&mut rng);
        let millis = since_epoch().subsec_millis();
        if !(10..900).contains(&millis) {
            tokio::time::sleep(Duration::from_millis(u64::from(1010 - millis) % 1000)).await;
        }
        let second = since_epoch().as_secs();
        let (theirs, ours) = tokio::join!(go.answer(&call), own.answer(&call));
        if (since_epoch() + Duration::from_millis(10)).as_secs() != second {
            return Comparison::TooSlow;
        }
        let found = differences(&theirs, &ours);
        if !found.is_empty() {
            return Comparison::Differs(format!(
                "call {number}, {}\n{found}",
                generate::describe(&call)
            ));
        }
    }
    // Penstock has pending writes for the denials that it gave from memory, so it must stop cleanly. The Go
    // service is only slow to stop.
    let ours = own.finish(Signal::TERM).await;
    let is_too_slow = since_epoch().as_secs() - started > LONGEST_RUN_SECONDS;
    let theirs = go.finish(Signal::KILL).await;
    assert!(theirs.keys().any(|name| name.starts_with("Redis")), "nothing was counted");
    match differences(&theirs, &ours) {
        _ if is_too_slow => Comparison::TooSlow,
        found if found.is_empty() => Comparison::Same,
        found => Comparison::Differs(found),
    }
}

/// `DIFFERENTIAL_POLICIES` says how many policies, and `DIFFERENTIAL_SEED` with which to start.
#[tokio::test]
#[ignore = "needs GO_RATELIMIT"]
async fn seeded_calls_get_the_same_answers_counters_and_statistics() {
    let number = |name, usual| env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (first, policies) = (number("DIFFERENTIAL_SEED", 0), number("DIFFERENTIAL_POLICIES", 204));
    let mut differing = Vec::new();
    for seed in first..first + policies {
        let (mut rng, mut tries) = (Rng::with_seed(seed), 0..20);
        let variables = VARIABLES[seed as usize % VARIABLES.len()];
        let has_cache = rng.u8(..3) == 0 && !variables.contains("STOP_CACHE_KEY");
        let variables = &format!("{variables} {}", if has_cache { "" } else { NO_CACHE });
        let policy = generate::Policy::new(&mut rng, variables);
        loop {
            tries.next().expect("the machine is too slow to fit a call in a second");
            match compare(&policy, variables, rng.clone()).await {
                Comparison::TooSlow => continue,
                Comparison::Same => {}
                Comparison::Differs(found) => {
                    eprintln!(
                        "seed {seed}, with {variables}\n{}\n{found}",
                        policy.files.join("\n")
                    );
                    differing.push(seed);
                }
            }
            break;
        }
    }
    assert!(differing.is_empty(), "these seeds differ: {differing:?}");
    eprintln!("{policies} policies of {CALLS} calls each: no difference");
}
