//! A webhook's receiver, which keeps every request and answers as it is told to.

use std::{
    convert::Infallible,
    fs,
    io::Write,
    process::{Command, Stdio},
    sync::Arc,
    thread,
};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use super::process::{eventually, free_port};

pub const SECRET: &str = "whsec_cGVuc3RvY2sncyB0ZXN0IHNlY3JldCwgMzIgYnl0ZXM=";

const VERIFY: &str = "\
import json, sys, standardwebhooks
for one in json.load(sys.stdin):
    standardwebhooks.Webhook(sys.argv[1]).verify(one['body'], one['headers'])";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Status(u16),
    Never,
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub path: String,
    pub headers: Json,
    pub body: String,
    pub answer: Answer,
}

impl Delivery {
    pub fn id(&self) -> &str {
        self.headers["webhook-id"].as_str().unwrap()
    }

    pub fn event(&self) -> Json {
        serde_json::from_str(&self.body).unwrap()
    }
}

pub struct Receiver {
    port: u16,
    state: Arc<Mutex<(Answer, Vec<Delivery>)>>,
    files: TempDir,
}

impl Receiver {
    /// It refuses connections until [`Self::listen`] is called.
    pub fn new() -> Self {
        let state = Arc::new(Mutex::new((Answer::Status(204), Vec::new())));
        let receiver = Self { port: free_port(), state, files: TempDir::new().unwrap() };
        receiver.write_secrets(SECRET);
        receiver
    }

    pub fn listen(&self) {
        let (listener, state) =
            (std::net::TcpListener::bind(("127.0.0.1", self.port)).unwrap(), self.state.clone());
        listener.set_nonblocking(true).unwrap();
        thread::spawn(move || serve(listener, state));
    }

    pub fn write_secrets(&self, text: &str) {
        fs::write(self.files.path().join("secret"), text).unwrap();
    }

    /// The flags of `serve` that name it.
    pub fn flags(&self) -> [String; 2] {
        [
            format!("--webhook-url=http://127.0.0.1:{}/hook?token=hush", self.port),
            format!("--webhook-secret-file={}", self.files.path().join("secret").display()),
        ]
    }

    pub fn answer(&self, answer: Answer) {
        self.state.lock().0 = answer;
    }

    pub fn deliveries(&self) -> Vec<Delivery> {
        self.state.lock().1.clone()
    }

    #[track_caller]
    pub fn await_delivery(&self, is_wanted: impl Fn(&Delivery) -> bool) -> Delivery {
        eventually("an event arrives", || self.deliveries().into_iter().find(&is_wanted))
    }
}

/// Whether the package `standardwebhooks` accepts the signature of each delivery.
pub fn are_verified(deliveries: &[Delivery], secret: &str) -> bool {
    let package =
        std::env::var_os("STANDARDWEBHOOKS_DIR").expect("tests/run installs standardwebhooks");
    let mut command = Command::new("python3");
    command.args(["-c", VERIFY, secret]).env("PYTHONPATH", package);
    let mut python = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let all: Vec<_> =
        deliveries.iter().map(|one| json!({ "body": one.body, "headers": one.headers })).collect();
    python.stdin.take().unwrap().write_all(json!(all).to_string().as_bytes()).unwrap();
    let output = python.wait_with_output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || complaint.contains("No matching signature"), "{complaint}");
    output.status.success()
}

#[tokio::main(flavor = "current_thread")]
async fn serve(listener: std::net::TcpListener, state: Arc<Mutex<(Answer, Vec<Delivery>)>>) {
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = service_fn(move |request| take(request, state.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn take(
    request: Request<Incoming>,
    state: Arc<Mutex<(Answer, Vec<Delivery>)>>,
) -> Result<Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let Ok(body) = body.collect().await else { return Ok(Response::default()) };
    let body = String::from_utf8(body.to_bytes().into()).unwrap();
    let headers =
        head.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    let answer = state.lock().0;
    state.lock().1.push(Delivery { path: head.uri.to_string(), headers, body, answer });
    let Answer::Status(status) = answer else { return std::future::pending().await };
    Ok(Response::builder()
        .status(status)
        .header("location", "/elsewhere")
        .body(String::new())
        .unwrap())
}
