//! Headless Chromium, driven over WebDriver.

use std::{net::TcpStream, process::Command};

use serde_json::{Value as Json, json};
use tempfile::TempDir;

use super::{
    client,
    process::{Process, free_port},
};

pub struct Browser {
    address: String,
    session: String,
    _driver: Process,
    _files: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let (files, port) = (TempDir::new().unwrap(), free_port());
        let mut driver = Process::spawn(
            Command::new("chromedriver").arg(format!("--port={port}")),
            &files.path().join("driver.log"),
        );
        let address = format!("127.0.0.1:{port}");
        driver.wait_until(|_| TcpStream::connect(&address).ok());
        let flags = "--headless --window-size=1360,1000 --disable-gpu --disable-quic --disable-dev-shm-usage --no-first-run \
                     --disable-background-networking --disable-component-update --disable-sync";
        // Chromium will not start its sandbox as root.
        let flags: Vec<_> = flags
            .split_whitespace()
            .chain(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .collect();
        let wanted = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": flags } } } });
        let started = client::send("POST", &address, "/session", &[], &wanted.to_string()).json();
        let session = started["value"]["sessionId"]
            .as_str()
            .unwrap_or_else(|| panic!("{started}"))
            .to_owned();
        let browser = Self { address, session, _driver: driver, _files: files };
        browser.command("POST", "/url", json!({ "url": url }));
        browser
    }

    pub fn text(&self, selector: &str) -> String {
        let script = "return document.querySelector(arguments[0])?.innerText ?? ''";
        self.command("POST", "/execute/sync", json!({ "script": script, "args": [selector] }))
            .as_str()
            .unwrap()
            .to_owned()
    }

    /// `\n` presses Enter.
    pub fn type_into(&self, selector: &str, text: &str) {
        let found =
            self.command("POST", "/element", json!({ "using": "css selector", "value": selector }));
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.command("POST", &format!("/element/{id}/value"), json!({ "text": text }));
    }

    pub fn screenshot(&self) -> Vec<u8> {
        use base64::Engine;
        base64::prelude::BASE64_STANDARD
            .decode(self.command("GET", "/screenshot", Json::Null).as_str().unwrap())
            .unwrap()
    }

    fn command(&self, method: &str, path: &str, body: Json) -> Json {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = client::send(
            method,
            &self.address,
            &format!("/session/{}{path}", self.session),
            &[],
            &body,
        );
        assert!(reply.status == 200 || std::thread::panicking(), "{reply:?}");
        reply.json()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.command("DELETE", "", Json::Null);
    }
}
