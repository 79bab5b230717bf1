//! Certificates as the usual `openssl` commands make them.

use std::process::Command;

use tempfile::TempDir;

use crate::{
    outages::THREE,
    refusals::assert_refused,
    security::is_served,
    support::{
        certificates::{Authority, Issued},
        mode::{MODES, Mode},
        penstock::Penstock,
        process::{eventually, free_port, output_of},
        redis::Redis,
    },
};

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

struct OpenSsl(TempDir);

impl OpenSsl {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn try_run(&self, arguments: &str) -> bool {
        let mut openssl = Command::new("openssl");
        output_of(openssl.current_dir(&self.0).args(arguments.split(' '))).status.success()
    }

    fn files(&self, name: &str) -> Issued {
        let path = |ending| self.0.path().join(format!("{name}.{ending}")).display().to_string();
        Issued { cert: path("crt"), key: path("key") }
    }

    /// It is marked as a CA.
    fn self_signed(&self, name: &str, address: &str) -> Issued {
        assert!(self.try_run(&format!(
            "req -x509 {NEW_KEY} -keyout {name}.key -out {name}.crt -subj /CN={name} \
             -addext subjectAltName=IP:{address}"
        )));
        self.files(name)
    }

    fn version_1(&self, name: &str, ca: &Issued) -> Issued {
        let new = format!("req {NEW_KEY} -keyout {name}.key -subj /CN={name}");
        let signer = format!("-CA {} -CAkey {} -out {name}.crt", ca.cert, ca.key);
        // From 3.2 OpenSSL must be asked for it. Before, it was what a bare request got.
        if !self.try_run(&format!("{new} -x509v1 -config /dev/null {signer}")) {
            assert!(self.try_run(&format!("{new} -out {name}.csr")));
            assert!(self.try_run(&format!("x509 -req -in {name}.csr {signer}")));
        }
        self.files(name)
    }
}

/// A replica that trusts `ca` and shows `own`, and its Redis, which shows `theirs` and trusts `ca` too.
fn start(mode: Mode, theirs: &Issued, own: &Issued, ca: &str) -> (Penstock, Redis) {
    let port = free_port();
    let tls = format!(
        "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {ca}",
        theirs.cert, theirs.key
    );
    let redis = Redis::start_on(free_port(), &[&tls]);
    let files = [
        ("PENSTOCK_REDIS_CA_FILE", ca),
        ("PENSTOCK_REDIS_CERT_FILE", &own.cert),
        ("PENSTOCK_REDIS_KEY_FILE", &own.key),
    ];
    (mode.start_with(&format!("rediss://127.0.0.1:{port}"), THREE, &files), redis)
}

#[test]
fn redis_may_be_its_own_ca_and_be_shown_a_version_1_certificate() {
    let openssl = OpenSsl::new();
    let redis = openssl.self_signed("redis", "127.0.0.1");
    let old = openssl.version_1("old", &redis);
    for (mode, own) in MODES.into_iter().flat_map(|mode| [(mode, &redis), (mode, &old)]) {
        let (server, _redis) = start(mode, &redis, own, &redis.cert);
        assert_eq!((server.get("/readyz").status, server.admitted("k", 10)), (200, 3));
    }
}

#[test]
fn a_redis_certificate_that_cannot_be_taken_is_unready_with_the_remedy() {
    let openssl = OpenSsl::new();
    let ca = openssl.self_signed("ca", "127.0.0.2");
    let stranger = openssl.self_signed("stranger", "127.0.0.1");
    let old = openssl.version_1("old", &ca);
    for (theirs, remedy) in [(&ca, "server name"), (&stranger, "the CA"), (&old, "version 1")] {
        for mode in MODES {
            assert_refused(&start(mode, theirs, &ca, &ca.cert).0, remedy);
        }
    }
}

#[tokio::test]
async fn a_caller_may_be_its_own_ca_and_a_refusal_is_logged() {
    let (openssl, authority) = (OpenSsl::new(), Authority::new());
    let (own, caller) = (authority.issue("127.0.0.1"), openssl.self_signed("caller", "127.0.0.1"));
    let files = ["--tls-cert-file", &own.cert, "--tls-key-file", &own.key];
    let server =
        Penstock::start(THREE, &[&files[..], &["--tls-client-ca-file", &caller.cert]].concat());
    assert!(is_served(&server, &authority, Some(&caller)).await);
    let stranger = openssl.self_signed("stranger", "127.0.0.1");
    assert!(!is_served(&server, &authority, Some(&stranger)).await);
    eventually("it warns", || server.logged("a caller's certificate is refused").pop());
}
