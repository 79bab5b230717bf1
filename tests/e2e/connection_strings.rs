//! Connection strings, each tried by psql and by Penstock.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use tempfile::TempDir;

use crate::support::{
    certificates::Authority,
    penstock::{Penstock, command, policy},
    postgres::{Postgres, program},
    process::{free_port, output_of},
};

const RULES: &str = "- { key: k, rate_limit: { algorithm: fixed_window, limit: 1000, per: 365d } }";
const SESSIONS: &str =
    "SELECT DISTINCT usename, datname, ssl FROM pg_stat_activity JOIN pg_stat_ssl USING (pid)";

/// Each line is the expected `user|database|TLS`, or `-` for no connection; any variables; and the string.
const TABLE: &str = r"
app|bills|t     ;; postgres://app:p%40ss@localhost:TLS/bills
app|bills|f     ;; postgresql://app:p%40ss@localhost:PLAIN/bills
app|bills|f     ;; postgres://app:p%40ss@localhost:TLS/bills?sslmode=disable
app|bills|f     ;; postgres://app:p%40ss@localhost:TLS/bills?sslmode=allow
tls|bills|t     ;; postgres://tls:p%40ss@localhost:TLS/bills?sslmode=allow
-               ;; postgres://tls:p%40ss@localhost:TLS/bills?sslmode=disable
app|bills|t     ;; postgres://app:p%40ss@localhost:TLS/bills?sslmode=prefer&connect_timeout=60
notls|bills|f   ;; postgres://notls:p%40ss@localhost:TLS/bills
app|bills|f     ;; postgres://app:p%40ss@localhost:TLS/bills?sslrootcert=STRANGER
-               ;; postgres://app:p%40ss@localhost:PLAIN/bills?sslmode=require&sslrootcert=ROOT
app|bills|t     ;; postgres://app:p%40ss@127.0.0.1:TLS/bills?sslmode=require&sslrootcert=ROOT
-               ;; postgres://app:p%40ss@localhost:TLS/bills?sslmode=require&sslrootcert=STRANGER
app|bills|t     ;; postgres://app:p%40ss@127.0.0.1:TLS/bills?sslmode=verify-ca&sslrootcert=ROOT
-               ;; postgres://app:p%40ss@127.0.0.1:TLS/bills?sslmode=verify-full&sslrootcert=ROOT
app|bills|t     ;; postgres://app:p%40ss@localhost:TLS/bills?sslmode=verify-full&sslrootcert=ROOT&channel_binding=require
app|bills|t     ;; postgres://app:p%40ss@localhost:TLS/bills?ssl=true&sslrootcert=ROOT&channel_binding=disable
-               ;; postgres://app:p%40ss@localhost:PLAIN/bills?channel_binding=require
-               ;; postgres://postgres@localhost:TLS/bills?channel_binding=require
holder|bills|t  ;; postgres://holder@localhost:TLS/bills?sslcert=CERTFILE&sslkey=KEYFILE
-               ;; postgres://holder@localhost:TLS/bills
app|bills|t     ;; postgres://app:p%40ss@localhost:TLS/bills?options=-c%20search_path%3Delsewhere%20-c%20work_mem%3D8MB
-               ;; postgres://app:p%40ss@localhost:TLS/bills?options=-c%20no_such%3D1
app|bills|t     ;; postgres://app:p%40ss@localhost:NOBODY,localhost:TLS/bills
app|bills|t     ;; postgres://app:p%40ss@localhost:STANDBY,localhost:TLS/bills?target_session_attrs=read-write
app|bills|t     ;; host=localhost,localhost port=STANDBY,TLS user=app password=p@ss dbname=bills target_session_attrs=primary
app|bills|f     ;; postgres://app@/bills?host=SOCKETS&port=TLS&sslmode=require
app|bills|f     ;; postgres://app@ENCODED:TLS/bills
app|bills|t     ;; postgres://?user=app&password=p%40ss&dbname=bills&host=localhost&port=TLS
app|bills|t     ;; host = localhost port=TLS user='app' password='p\@ss' dbname=bills keepalives_idle=30 keepalives_count=3 tcp_user_timeout=90000
app|bills|t     ;; host=localhost hostaddr=127.0.0.1 port=TLS user=app password=p@ss dbname=bills sslmode=verify-full sslrootcert=ROOT
app|bills|t     ;; hostaddr=127.0.0.1 port=TLS user=app password=p@ss dbname=bills gssencmode=disable client_encoding=LATIN1 sslsni=0 ssl_max_protocol_version=TLSv1.2
postgres|postgres|t ;; postgres://postgres@localhost:TLS
app|bills|t     ; PGHOST=localhost PGPORT=TLS PGUSER=app PGPASSWORD=p@ss PGDATABASE=bills ; postgres://
app|bills|f     ; PGPORT=TLS PGSSLMODE=disable PGUSER=other ; postgres://app:p%40ss@localhost/bills
app|bills|t     ; PGSSLMODE=disable ; postgres://app:p%40ss@localhost:TLS/bills?sslmode=prefer
-               ; PGSSLMODE=verify-full PGSSLROOTCERT=STRANGER ; postgres://app:p%40ss@localhost:TLS/bills
app|bills|t     ; PGPASSFILE=OWNDIR/.pgpass ; postgres://app@localhost:TLS/bills
app|bills|t     ; HOME=OWNDIR ; postgres://app@localhost:TLS/bills?sslmode=verify-full
app|bills|t     ; HOME=OWNDIR ; service=ledger dbname=bills
-               ;; postgres://app:wrong@localhost:TLS/bills
-               ;; postgres://app@localhost:TLS/bills
-               ;; postgres://app:p%40ss@localhost:TLS/nowhere
-               ;; postgres://app:p%40ss@localhost:TLS/bills?no_such=1";

fn by_psql(text: &str, variables: &[(&str, &str)]) -> String {
    let mut psql = program("psql");
    psql.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    psql.env("HOME", "/nonexistent").envs(variables.iter().copied());
    let output = output_of(psql.args([
        "-XAtqw",
        "-c",
        &format!("{SESSIONS} WHERE pid = pg_backend_pid()"),
        text,
    ]));
    let session = String::from_utf8(output.stdout).unwrap().trim().to_owned();
    if output.status.success() { session } else { "-".into() }
}

/// Returns Penstock's sessions on the servers, or else why it has exited or is unready.
fn by_penstock(
    text: &str,
    variables: &[(&str, &str)],
    servers: &[&Postgres],
) -> Result<String, String> {
    let name = format!("run{}", fastrand::u64(..));
    let flags = ["--store", &format!("default={text}"), "--key-prefix", &name];
    let with_variables = || {
        let mut command = command();
        command.envs(variables.iter().copied()).env("PGAPPNAME", &name);
        command
    };
    if text.contains("?no_such") {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, policy(RULES)).unwrap();
        let output =
            output_of(with_variables().arg("serve").args(flags).arg("--config").arg(file.path()));
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    let server = Penstock::start_with(with_variables(), RULES, &flags);
    assert!(!server.process.log().contains("p@ss") && !server.process.log().contains("p%40ss"));
    if server.get("/readyz").status == 503 {
        let line = server.logged("PostgreSQL is unavailable").remove(0);
        assert_eq!(line["store"], "default");
        return Err(format!("{}: {}", line["error"], line["remedy"].as_str().unwrap()));
    }
    assert!(!server.check("k").degraded, "{text}: {}", server.process.log());
    let has_fallen_back = text.contains("notls:") || text.contains("?sslrootcert=");
    assert_eq!(server.process.log().contains("used without it"), has_fallen_back, "{text}");
    let sessions = format!("{SESSIONS} WHERE application_name = '{name}'");
    Ok(servers.iter().map(|postgres| postgres.run(&sessions)).collect())
}

fn write_private(path: std::path::PathBuf, contents: impl AsRef<[u8]>) -> String {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    path.display().to_string()
}

#[test]
fn penstock_connects_where_psql_does_and_with_the_same_encryption() {
    let (mut secure, plain) = (Postgres::start(), Postgres::start());
    let (authority, stranger, home) = (Authority::new(), Authority::new(), TempDir::new().unwrap());
    for postgres in [&secure, &plain] {
        postgres.set("password_encryption", "scram-sha-256");
        postgres.run("CREATE DATABASE bills");
        for user in ["app", "tls", "notls", "holder"] {
            postgres.run(&format!(
                "CREATE USER {user} PASSWORD 'p@ss'; GRANT CREATE ON DATABASE bills TO {user}"
            ));
        }
    }
    let (issued, holder) = (authority.issue("localhost"), authority.issue("holder"));
    secure.install(&authority.cert(), "ca.crt");
    secure.set("ssl_ca_file", "ca.crt");
    secure.serve_tls(&issued.cert, &issued.key);
    secure.add_logins(
        "hostnossl all tls,holder all reject\nhostssl all notls all reject\n\
         hostssl all holder all trust clientcert=verify-ca",
    );
    let standby = secure.synchronous_standby();
    let own = |name: &str, contents: &[u8]| write_private(home.path().join(name), contents);
    own(".pgpass", b"localhost:1:*:app:wrong\n*:*:bills:app:p@ss\n");
    own(".postgresql/root.crt", &fs::read(authority.cert()).unwrap());
    let service = format!(
        "[other]\nuser=x\n[ledger]\n# A comment.\nhost=localhost\nport={}\nuser=app\ndbname=x\n",
        secure.port
    );
    own(".pg_service.conf", service.as_bytes());
    let names = [
        ("STANDBY", standby.port.to_string()),
        ("PLAIN", plain.port.to_string()),
        ("NOBODY", free_port().to_string()),
        ("TLS", secure.port.to_string()),
        ("SOCKETS", secure.sockets().to_owned()),
        ("ENCODED", secure.sockets().replace('/', "%2F")),
        ("ROOT", authority.cert()),
        ("STRANGER", stranger.cert()),
        ("CERTFILE", holder.cert),
        ("KEYFILE", own("holder.key", &fs::read(holder.key).unwrap())),
        ("OWNDIR", home.path().display().to_string()),
    ];
    let table =
        regex::Regex::new(r"\b[A-Z]+\b").unwrap().replace_all(TABLE, |word: &regex::Captures| {
            names
                .iter()
                .find(|(name, _)| *name == &word[0])
                .map_or(&word[0], |(_, value)| value)
                .to_owned()
        });
    for line in table.trim().lines() {
        let [expected, variables, text] = line.split(';').map(str::trim).collect::<Vec<_>>()[..]
        else {
            panic!("{line}")
        };
        let variables: Vec<_> =
            variables.split_whitespace().map(|it| it.split_once('=').unwrap()).collect();
        assert_eq!(by_psql(text, &variables), expected, "psql: {line}");
        let own = by_penstock(text, &variables, &[&secure, &plain]);
        eprintln!("{text}: {own:?}");
        assert_eq!(own.as_deref().unwrap_or("-"), expected, "{line}: {own:?}");
    }
}

#[test]
fn require_checks_the_certificate_and_its_error_gives_both_remedies() {
    let (postgres, authority) = (Postgres::start(), Authority::new());
    let issued = authority.issue("ledger.test");
    postgres.serve_tls(&issued.cert, &issued.key);
    let [required, unchecked] =
        ["require", "no-verify"].map(|mode| format!("{}?sslmode={mode}", postgres.url()));
    assert_eq!(by_psql(&required, &[]), "postgres|postgres|t");
    let error = by_penstock(&required, &[], &[&postgres]).unwrap_err();
    assert!(error.contains("sslrootcert") && error.contains("sslmode=no-verify"), "{error}");
    assert_eq!(by_penstock(&unchecked, &[], &[&postgres]).unwrap(), "postgres|postgres|t");
}

/// As PostgreSQL's manual makes them: with only a common name, and perhaps as X.509 version 1.
#[test]
fn certificates_without_an_alternative_name_work_as_they_do_in_psql() {
    let files = TempDir::new().unwrap();
    let path = |name| files.path().join(name).display().to_string();
    for arguments in [
        "req -new -x509 -nodes -subj /CN=localhost -keyout server.key -out self.crt",
        "req -new -subj /CN=localhost -key server.key -out server.csr",
        "x509 -req -in server.csr -CA self.crt -CAkey server.key -set_serial 1 -out old.crt",
    ] {
        let output =
            output_of(Command::new("openssl").args(arguments.split(' ')).current_dir(&files));
        assert!(output.status.success(), "{arguments}");
    }
    let checked = format!("?sslmode=verify-full&sslrootcert={}", path("self.crt"));
    for (cert, host, query, expected) in [
        ("self.crt", "localhost", &*checked, "postgres|postgres|t"),
        ("self.crt", "127.0.0.1", &checked, "-"),
        ("old.crt", "localhost", "", "postgres|postgres|t"),
    ] {
        let postgres = Postgres::start();
        postgres.serve_tls(&path(cert), &path("server.key"));
        let text = postgres.url().replace("127.0.0.1", host) + query;
        assert_eq!(by_psql(&text, &[]), expected, "{text}");
        assert_eq!(
            by_penstock(&text, &[], &[&postgres]).as_deref().unwrap_or("-"),
            expected,
            "{text}"
        );
    }
}

#[test]
fn a_pooler_that_requires_tls_gets_it_and_any_lasting_refusal_is_unready() {
    let (mut postgres, authority) = (Postgres::start(), Authority::new());
    let issued = authority.issue("ledger.test");
    postgres.install(&issued.cert, "pooler.crt");
    postgres.install(&issued.key, "pooler.key");
    let (_pooler, url) = postgres.behind_a_pooler_with(
        "client_tls_sslmode = require\nclient_tls_cert_file = data/pooler.crt\n\
         client_tls_key_file = data/pooler.key\nclient_login_timeout = 2\nquery_wait_timeout = 2",
    );
    assert_eq!(by_penstock(&url, &[], &[&postgres]).unwrap(), "postgres|postgres|f");
    for (query, cause) in
        [("sslmode=disable", "SSL required"), ("options=-c%20no_such%3D1", "startup parameter")]
    {
        let error = by_penstock(&format!("{url}?{query}"), &[], &[&postgres]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    // A database that is only away leaves a new replica ready.
    postgres.stop();
    for away in [url, postgres.url()] {
        let server = Penstock::start(RULES, &["--store", &format!("default={away}")]);
        let state = (server.get("/readyz").status, server.metric("penstock_store_up"));
        assert_eq!(state, (200, 0.0), "{}", server.process.log());
    }
}

#[test]
fn a_server_key_that_only_psql_can_use_does_not_lead_to_plain_text() {
    let (postgres, folder) = (Postgres::start(), TempDir::new().unwrap());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-521 -nodes \
                   -subj /CN=localhost -keyout key -out cert";
    let made = output_of(Command::new("openssl").args(request.split(' ')).current_dir(&folder));
    assert!(made.status.success(), "{made:?}");
    let file = |name: &str| folder.path().join(name).display().to_string();
    postgres.serve_tls(&file("cert"), &file("key"));
    let text = format!("postgres://postgres@localhost:{}", postgres.port);
    assert_eq!(by_psql(&text, &[]), "postgres|postgres|t");
    let refusal = by_penstock(&text, &[], &[&postgres]).unwrap_err();
    assert!(refusal.contains("a key other than P-521"), "{refusal}");
}
