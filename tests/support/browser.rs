//! Headless Chromium, driven over WebDriver.

use std::{net::TcpStream, process::Command};

use regex::Regex;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use super::{
    client,
    process::{Process, eventually, free_port},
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

    pub fn run(&self, script: &str, arguments: Json) -> Json {
        self.command("POST", "/execute/sync", json!({ "script": script, "args": arguments }))
    }

    /// Of the first element that matches, if it is shown, with single spaces for all white space.
    pub fn text(&self, selector: &str) -> String {
        let script = "const found = document.querySelector(arguments[0]);
            return found?.checkVisibility() ? found.innerText.replace(/\\s+/g, ' ').trim() : ''";
        self.run(script, json!([selector])).as_str().unwrap().to_owned()
    }

    /// Waits until the element's text matches this regular expression, and gives the text.
    #[track_caller]
    pub fn shows(&self, selector: &str, pattern: &str) -> String {
        let (regex, mut last) = (Regex::new(pattern).unwrap(), LastSeen(String::new()));
        eventually(&format!("{selector} shows {pattern}"), || {
            last.0 = self.text(selector);
            regex.is_match(&last.0).then(|| last.0.clone())
        })
    }

    /// In place of what it holds. `\n` presses Enter.
    pub fn type_into(&self, selector: &str, text: &str) {
        let element = self.find("css selector", selector);
        self.command("POST", &format!("{element}/clear"), json!({}));
        self.command("POST", &format!("{element}/value"), json!({ "text": text }));
    }

    /// The innermost element of a section that has this text.
    pub fn click(&self, section: &str, text: &str) {
        let element =
            self.find("xpath", &format!("//*[@id='{section}']//*[contains(text(), '{text}')]"));
        self.command("POST", &format!("{element}/click"), json!({}));
    }

    /// Presses keys in whatever has the focus.
    pub fn press(&self, keys: &[char]) {
        let actions = keys.iter().flat_map(|key| {
            ["keyDown", "keyUp"].map(|action| json!({ "type": action, "value": key }))
        });
        let source = json!({ "type": "key", "id": "keyboard", "actions": Vec::from_iter(actions) });
        self.command("POST", "/actions", json!({ "actions": [source] }));
    }

    /// Checks that nothing is cut off, and that no name is squeezed. `SCREENSHOTS` names a folder for pictures.
    pub fn assert_fits_a_desk_and_a_phone(&self, name: &str) {
        let layout = "const shown = (selector) => [...document.querySelectorAll(selector)].filter((one) => one.checkVisibility());
            return [
                shown('td, button').filter((cell) => cell.getBoundingClientRect().right > innerWidth).length,
                shown('td:first-child').filter((cell) => cell.clientWidth < 110).length,
                document.documentElement.scrollWidth > innerWidth,
            ]";
        for width in [1280, 390] {
            self.resize(width, 800);
            assert_eq!(self.run(layout, json!([])), json!([0, 0, false]), "at {width}");
            if let Some(folder) = std::env::var_os("SCREENSHOTS") {
                let height = self.run("return document.body.scrollHeight", json!([]));
                self.resize(width, height.as_u64().unwrap());
                let path = std::path::Path::new(&folder).join(format!("{name}-{width}.png"));
                std::fs::write(path, self.screenshot()).unwrap();
            }
        }
    }

    fn find(&self, using: &str, value: &str) -> String {
        let found = self.command("POST", "/element", json!({ "using": using, "value": value }));
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    /// A window cannot be as narrow as a phone, so this emulates the screen.
    pub fn resize(&self, width: u64, height: u64) {
        let params =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.command(
            "POST",
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": params }),
        );
    }

    fn screenshot(&self) -> Vec<u8> {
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

/// Tells what the page showed instead, if a test gives up.
struct LastSeen(String);

impl Drop for LastSeen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the page showed: {}", self.0);
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.command("DELETE", "", Json::Null);
    }
}
