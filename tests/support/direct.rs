//! Calls to the direct API over HTTP, in the domain `test`.

use serde_json::{Value as Json, json};

use super::{client::check_body, penstock::Penstock};

#[derive(Debug)]
pub struct Checked {
    pub allowed: bool,
    pub degraded: bool,
    /// Empty if it opened none.
    pub reservation: String,
    /// For each limit that applied.
    pub remaining: Vec<u64>,
}

impl Penstock {
    /// A leaky bucket answers at once, rather than hold the call.
    #[track_caller]
    pub fn check(&self, descriptors: &str) -> Checked {
        let mut body = check_body("test", descriptors);
        body["noWait"] = true.into();
        let reply = self.post("/v1/check", body);
        assert!(matches!(reply.status, 200 | 429), "{descriptors}: {reply:?}");
        let answer = reply.json();
        let remaining = |limit: &Json| limit["remaining"].as_str().unwrap().parse().unwrap();
        Checked {
            allowed: answer["allowed"] == true,
            degraded: answer["degraded"] == true,
            reservation: answer["reservation"].as_str().unwrap().to_owned(),
            remaining: answer["limits"].as_array().unwrap().iter().map(remaining).collect(),
        }
    }

    /// How many are admitted of so many calls in a row, whether or not the store decides them.
    #[track_caller]
    pub fn admitted(&self, descriptors: &str, times: usize) -> usize {
        (0..times).filter(|_| self.check(descriptors).allowed).count()
    }

    /// Makes a call that must be admitted, and gives its reservation.
    #[track_caller]
    pub fn reserve(&self, descriptors: &str) -> String {
        let answer = self.check(descriptors);
        assert!(answer.allowed && !answer.reservation.is_empty(), "{descriptors}: {answer:?}");
        answer.reservation
    }

    /// What the store says is left of a descriptor's first limit.
    #[track_caller]
    pub fn left(&self, descriptor: &str) -> u64 {
        let answer = self.check(&format!("{descriptor}*0"));
        assert!(!answer.degraded, "{descriptor}: {answer:?}");
        answer.remaining[0]
    }

    /// Whether the reservation was open.
    #[track_caller]
    pub fn settle(&self, reservation: &str, cost: Option<u64>) -> bool {
        let reply = self.post("/v1/settle", json!({ "reservation": reservation, "cost": cost }));
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json()["settled"] == true
    }

    /// Whether the reservation is open.
    #[track_caller]
    pub fn renew(&self, reservation: &str) -> bool {
        let reply = self.post("/v1/renew", json!({ "reservation": reservation }));
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json()["renewed"] == true
    }
}
