//! Calls to the admin listener, in the domain `test`.

use serde_json::{Value as Json, json};

use super::{
    client::{self, Reply, check_body},
    penstock::{Penstock, command},
    process::output_of,
};

impl Penstock {
    /// Runs a command against the admin listener. Gives its output or, if it fails, its complaint.
    pub fn manage(&self, arguments: &str) -> Result<String, String> {
        let mut command = command();
        let output = output_of(
            command.args(arguments.split(' ')).args(["--admin-addr", self.address("admin")]),
        );
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    fn admin(&self, method: &str, path: &str, body: &str) -> Reply {
        client::send(method, self.address("admin"), path, &[], body)
    }

    pub fn try_override(&self, descriptor: &str, limit: u64) -> Reply {
        let body = json!({ "domain": "test", "entries": entries(descriptor), "limit": limit });
        self.admin("POST", "/v1/overrides", &body.to_string())
    }

    #[track_caller]
    pub fn set_override(&self, descriptor: &str, limit: u64) {
        let reply = self.try_override(descriptor, limit);
        assert_eq!(reply.status, 200, "{reply:?}");
    }

    #[track_caller]
    pub fn remove_override(&self, descriptor: &str) {
        let body = json!({ "domain": "test", "entries": entries(descriptor) });
        let reply = self.admin("DELETE", "/v1/overrides", &body.to_string());
        assert_eq!(reply.status, 200, "{reply:?}");
    }

    /// What the store holds, each as `VALUE:LIMIT`, in order. None if it cannot be asked.
    pub fn listed_overrides(&self) -> Option<Vec<String>> {
        let reply = Some(self.admin("GET", "/v1/overrides", "")).filter(|one| one.status == 200)?;
        let text = |one: &Json| format!("{}:{}", one["entries"][0]["value"], one["limit"]);
        let all = reply.json()["overrides"].as_array().cloned().unwrap_or_default();
        let mut all: Vec<_> = all.iter().map(|one| text(one).replace('"', "")).collect();
        all.sort();
        Some(all)
    }

    #[track_caller]
    pub fn reset(&self, descriptor: &str) {
        let reply = self.admin("POST", "/v1/reset", &check_body("test", descriptor).to_string());
        assert_eq!(reply.status, 200, "{reply:?}");
    }
}

fn entries(descriptor: &str) -> Json {
    check_body("test", descriptor)["descriptors"][0]["entries"].take()
}
