//! Budget alerts in PostgreSQL. A window's column `alerts` says which it has had, and the table `events` holds
//! those that the webhook has yet to accept.

mod queue;
mod recording;

pub use self::recording::{Alerts, Cause};
