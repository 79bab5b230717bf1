//! Real Envoy and Penstock, between a client and a provider that the test plays byte by byte.

use std::{
    cell::Cell,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use regex::Regex;

use crate::support::{
    client,
    envoy::Envoy,
    penstock::Penstock,
    process::{NEVER, PATIENCE, connect, eventually, free_port},
    project,
};

pub const JSON: &str = "content-type: application/json";
pub const EVENTS: &str = "content-type: text/event-stream; charset=utf-8";

pub struct Gateway {
    pub penstock: Penstock,
    pub envoy: Envoy,
    provider: Option<TcpListener>,
    orgs: Cell<u32>,
    settles: Cell<u32>,
}

impl Gateway {
    pub fn start() -> Self {
        Self::start_edited(|config| config)
    }

    pub fn start_edited(edit: impl FnOnce(String) -> String) -> Self {
        let policy = project("config/billing/llm.yaml");
        Self::launch(Penstock::serve(&policy, &["--store", "ledger=memory"]), edit)
    }

    pub fn launch(penstock: Penstock, edit: impl FnOnce(String) -> String) -> Self {
        let (port, provider_port) = (free_port(), free_port());
        let provider = TcpListener::bind(("127.0.0.1", provider_port)).unwrap();
        provider.set_nonblocking(true).unwrap();
        let shipped = fs::read_to_string(project("deploy/envoy-llm.yaml")).unwrap();
        let mut config = Regex::new(r"timeout: [\d.]+s")
            .unwrap()
            .replace_all(&shipped, format!("timeout: {}s", NEVER.as_secs()))
            .replace("filename: deploy", &format!("filename: {}", project("deploy").display()));
        for (usual, own) in [
            (10000, port),
            (8081, penstock.grpc_port()),
            (9000, provider_port),
            (9001, start_authentication()),
        ] {
            config =
                config.replace(&format!("port_value: {usual} "), &format!("port_value: {own} "));
        }
        let envoy = Envoy::run(&edit(config), port);
        Self { penstock, envoy, provider: Some(provider), orgs: 0.into(), settles: 0.into() }
    }

    pub fn stop_provider(&mut self) {
        self.provider = None;
    }

    /// An organisation that has spent nothing: `org1`, then `org2` and so on.
    fn new_org(&self) -> String {
        self.orgs.set(self.orgs.get() + 1);
        format!("org{}", self.orgs.get())
    }

    /// Makes a call that the provider does not answer, and gives its status.
    pub fn status_of(&self, method: &str, path: &str, headers: &[(&str, &[u8])]) -> u16 {
        client::send(method, &self.envoy.address, path, headers, "{}").status
    }

    /// Starts a call for a new organisation, and waits until it reaches the provider.
    pub fn call(&self) -> Call<'_> {
        self.call_with("/v1/chat/completions", &[])
    }

    pub fn call_with(&self, path: &str, headers: &[&str]) -> Call<'_> {
        let (org, mut client) = (self.new_org(), connect(&self.envoy.address));
        let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
        let request = format!(
            "POST {path} HTTP/1.1\r\nhost: llm\r\nauthorization: Bearer sk-{org}\r\n\
             {headers}content-length: 2\r\n\r\n{{}}"
        );
        client.write_all(request.as_bytes()).unwrap();
        let listener = self.provider.as_ref().unwrap();
        let (provider, _) = eventually("the call reaches the provider", || listener.accept().ok());
        provider.set_nonblocking(false).unwrap();
        provider.set_nodelay(true).unwrap();
        provider.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut reader = BufReader::new(&provider);
        let request = read_head(&mut reader);
        reader.read_exact(&mut [0; 2]).unwrap();
        Call { gateway: self, org, request, client: BufReader::new(client), provider }
    }

    /// The bill for a whole reply that comes in chunks of this size.
    pub fn bill_for(&self, head: &str, body: &str, size: usize) -> u64 {
        let mut call = self.call();
        call.answer(200, head);
        body.as_bytes().chunks(size).for_each(|chunk| call.send(chunk));
        call.finish()
    }

    /// What the organisation has used of each of the policy's five limits.
    pub fn used(&self, org: &str) -> Vec<u64> {
        let read = client::check_body("llm", &format!("org={org},since=2026-01-31,team=t,key=k*0"));
        let answer = self.penstock.post("/v1/check", read).json();
        let limits = answer["limits"].as_array().unwrap();
        limits.iter().map(|limit| limit["used"].as_str().unwrap().parse().unwrap()).collect()
    }

    /// Waits for one more settle, and gives the money that the organisation has then spent.
    pub fn settled_bill(&self, org: &str) -> u64 {
        self.settles.set(self.settles.get() + 1);
        let settles = self.settles.get().into();
        self.penstock.await_metric(r#"penstock_settles_total{result="settled"}"#, settles);
        assert_eq!(self.penstock.metric("penstock_unpriced_amounts_total"), 0.0);
        assert_eq!(self.envoy.counter("http.ingress.lua.errors"), 0);
        self.used(org)[0]
    }
}

/// Both ends of a call that has reached the provider. The methods that end it give its bill.
pub struct Call<'a> {
    gateway: &'a Gateway,
    org: String,
    /// The request's head, as the provider got it.
    pub request: String,
    client: BufReader<TcpStream>,
    provider: TcpStream,
}

impl Call<'_> {
    /// The provider sends a reply's head, and the client gets it.
    pub fn answer(&mut self, status: u16, headers: &str) {
        let head = format!(
            "HTTP/1.1 {status} Status\r\nconnection: close\r\n\
             transfer-encoding: chunked\r\n{headers}\r\n\r\n"
        );
        self.provider.write_all(head.as_bytes()).unwrap();
        assert_eq!(self.read_status(), status);
    }

    /// The provider sends a whole JSON reply in one write, with a `content-length`.
    pub fn answer_at_once(mut self, body: &str) -> u64 {
        let head = format!("connection: close\r\n{JSON}\r\ncontent-length: {}", body.len());
        let reply = format!("HTTP/1.1 200 OK\r\n{head}\r\n\r\n{body}");
        self.provider.write_all(reply.as_bytes()).unwrap();
        assert_eq!(self.read_status(), 200);
        self.gateway.settled_bill(&self.org)
    }

    fn read_status(&mut self) -> u16 {
        read_head(&mut self.client).split(' ').nth(1).unwrap().parse().unwrap()
    }

    /// The provider sends a chunk, and the client gets it unchanged before any more is sent. So Envoy
    /// has seen the reply cut at this very byte, and has held nothing back.
    pub fn send(&mut self, chunk: impl AsRef<[u8]>) {
        let chunk = chunk.as_ref();
        let size = format!("{:x}\r\n", chunk.len());
        self.provider.write_all(&[size.as_bytes(), chunk, b"\r\n"].concat()).unwrap();
        let mut received = Vec::new();
        while received.len() < chunk.len() {
            received.extend(self.read_chunk());
        }
        assert!(received == chunk, "the reply was changed");
    }

    pub fn finish(mut self) -> u64 {
        self.provider.write_all(b"0\r\n\r\n").unwrap();
        assert_eq!(self.read_chunk(), b"");
        self.gateway.settled_bill(&self.org)
    }

    pub fn client_hangs_up(self) -> u64 {
        drop(self.client);
        self.gateway.settled_bill(&self.org)
    }

    pub fn provider_hangs_up(self) -> u64 {
        drop(self.provider);
        self.gateway.settled_bill(&self.org)
    }

    fn read_chunk(&mut self) -> Vec<u8> {
        let mut line = String::new();
        self.client.read_line(&mut line).unwrap();
        let size = usize::from_str_radix(line.trim(), 16).unwrap();
        let mut chunk = vec![0; size + 2];
        self.client.read_exact(&mut chunk).unwrap();
        chunk.truncate(size);
        chunk
    }
}

fn read_head(reader: &mut impl BufRead) -> String {
    let lines = reader.lines().map(Result::unwrap);
    lines.take_while(|line| !line.is_empty()).map(|line| line + "\n").collect()
}

/// Starts a service for which the key `sk-NAME` belongs to the organisation `NAME`, and gives its port.
/// It knows no team for `sk-teamless`.
fn start_authentication() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let key = Regex::new(r"(?m)^(?:authorization: Bearer|x-api-key:) sk-(\w*)$").unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let request = read_head(&mut BufReader::new(&stream));
            let verdict = key.captures(&request).map_or("401 Unauthorized".into(), |key| {
                let (org, rest) = (&key[1], "x-since: 2026-01-31\r\nx-key-id: k");
                let team = if org == "teamless" { "" } else { "x-team: t\r\n" };
                format!("200 OK\r\nx-org: {org}\r\n{team}{rest}")
            });
            let reply =
                format!("HTTP/1.1 {verdict}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    port
}
