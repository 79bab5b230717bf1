//! Named admin users, and the log of what they change.

use std::{
    fs,
    io::{Read, Write},
    net::Shutdown,
};

use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::support::{
    client,
    penstock::{Penstock, command},
    process::{connect, output_of, replace_file},
    project,
    proxy::Proxy,
    redis::Redis,
};

const RULES: &str =
    "- { key: org, rate_limit: { name: daily, algorithm: fixed_window, limit: 10, per: 1d } }";

#[test]
fn each_change_is_logged_with_who_made_it_what_it_was_and_why() {
    let files = TempDir::new().unwrap();
    let (users, token) = (files.path().join("users"), files.path().join("token"));
    fs::write(
        &users,
        "\u{feff}# On call\r\n\r\nbilling  Write\tsesame-1\r\nsupport read sesame-2\r\n",
    )
    .unwrap();
    let server = Penstock::start(RULES, &["--admin-users-file", users.to_str().unwrap()]);
    let run = |secret: &str, arguments: &str| {
        fs::write(&token, secret).unwrap();
        let mut command = command();
        command.args(arguments.split(' ')).args(["--admin-addr", server.address("admin")]);
        let output = output_of(command.arg("--admin-token-file").arg(&token));
        String::from_utf8(output.stderr).unwrap()
    };
    server.check("org=a*4");
    for (arguments, message, old, new) in [
        ("override set test org=a --limit 50", "override set", 10, 50),
        ("override remove test org=a", "override removed", 50, 10),
        ("reset test org=a", "budgets reset", 4, 0),
    ] {
        assert!(run("sesame-2", arguments).contains("may only read"), "{arguments}");
        assert_eq!(run("sesame-1", &format!("{arguments} --reason a\nb")), "");
        let lines = server.logged(message);
        let fields = ["actor", "descriptor", "name", "old", "new", "reason"];
        let logged: Json = fields.iter().map(|field| lines[0][field].clone()).collect();
        assert_eq!(
            (lines.len(), logged),
            (1, json!(["billing", "org=a", "daily", old, new, "a\nb"]))
        );
    }
    assert_eq!(run("sesame-2", "explain test org=a") + &run("sesame-2", "override list"), "");
    assert_eq!(client::get(server.address("admin"), "/v1/rules", &[]).status, 401);

    replace_file(&users, "support write sesame-2");
    assert_eq!(run("sesame-2", "reset test org=a"), "");
    assert!(run("sesame-1", "override list").contains("does not know this token"));
    replace_file(&users, "sesame-2 support");
    assert!(run("sesame-2", "override list").contains("does not know this token"));
    server.logged("admits nobody");
    assert!(!server.process.log().contains("sesame"));
}

#[test]
fn a_change_is_logged_though_its_caller_hangs_up_or_its_store_fails() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port);
    let server = Penstock::start(RULES, &["--redis", &proxy.url()]);
    let entries = json!([{ "key": "org", "value": "a" }]);
    for (route, body, message) in [
        ("overrides", json!({ "domain": "test", "entries": entries, "limit": 50 }), "override set"),
        ("grants", json!({ "domain": "test", "entries": entries, "amount": 5 }), "grant made"),
        (
            "reset",
            json!({ "domain": "test", "descriptors": [{ "entries": entries }] }),
            "budgets reset",
        ),
    ] {
        proxy.hold_back();
        let (mut caller, body) = (connect(server.address("admin")), body.to_string());
        // The interim answer shows that the request is being served.
        let head = format!(
            "POST /v1/{route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\
             content-length: {}\r\nexpect: 100-continue\r\n\r\n",
            body.len()
        );
        caller.write_all(head.as_bytes()).unwrap();
        caller.read_exact(&mut [0]).unwrap();
        caller.write_all(body.as_bytes()).unwrap();
        caller.shutdown(Shutdown::Write).unwrap();
        let mut heard = String::new();
        caller.read_to_string(&mut heard).unwrap();
        assert!(heard.ends_with("100 Continue\r\n\r\n"), "{heard}");
        proxy.let_through();
        assert_eq!(server.logged(message).len(), 1);
    }
    assert_eq!(server.left("org=a"), 55);

    drop(proxy);
    server.manage("override remove test org=a").unwrap_err();
    let logged = &server.logged("may have been made")[0];
    assert_eq!([&logged["actor"], &logged["route"]], ["anonymous", "DELETE /v1/overrides"]);
}

#[test]
fn a_bad_users_file_stops_the_start_with_its_line_and_no_token() {
    let files = TempDir::new().unwrap();
    for (text, cause) in [
        ("a read sesame\nb sesame write", "users:2: expected a name"),
        ("a read sesame\nb write sesame", "users:2: this token is listed twice"),
        ("# nobody\n", "is empty"),
    ] {
        fs::write(files.path().join("users"), text).unwrap();
        let mut serve = command();
        serve.current_dir(&files).args(["serve", "--admin-users-file", "users"]);
        serve.args(
            ["grpc", "http", "admin"].map(|listener| format!("--{listener}-addr=127.0.0.1:0")),
        );
        let error =
            String::from_utf8(output_of(serve.arg("--config").arg(project("config"))).stderr)
                .unwrap();
        assert!(error.contains(cause) && !error.contains("sesame"), "{error}");
    }
}
