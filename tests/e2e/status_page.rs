//! The status page, in a real browser.

mod customer;
mod explaining;
mod fleet;
mod health;
mod lists;
mod on_call;

use crate::support::{browser::Browser, penstock::Penstock};

const ONCE: &str = "algorithm: sliding_log, limit: 1, per: 1d";

/// Returns once it has figures.
fn open(server: &Penstock) -> Browser {
    let browser = Browser::open(&format!("http://{}/", server.address("admin")));
    browser.shows("#badges", "replica");
    browser
}

fn explain(browser: &Browser, descriptor: &str) {
    browser.type_into("#domain", "test");
    browser.type_into("#descriptors", &format!("{descriptor}\n"));
}
