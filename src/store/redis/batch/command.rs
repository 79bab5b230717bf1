//! Chooses the script for a batch, and builds the Redis command that runs it.
//!
//! `ARGV[1]` of every decision script starts with a header that `scripts/shared/start.lua` reads: the time (a
//! double), 1 if there is a routing key (`u8`), and where in `ARGV` the undeclared keys start (`u8`, or 0).
//! All numbers are little-endian.

use std::ops::Range;

use bytes::BufMut;
use redis::Cmd;

use super::{Batch, general, lean};
use crate::store::redis::{deployment::Deployment, scripts};

impl Batch {
    /// `with_source` sends the script's text. `may_be_full` says that Redis was recently out of memory.
    pub fn command(&self, deployment: &Deployment, with_source: bool, may_be_full: bool) -> Cmd {
        let lean_script = self.lean_script().filter(|_| !may_be_full);
        let mut command = lean_script.unwrap_or(&scripts::GENERAL).command(with_source);

        // A Cluster node refuses a script that declares keys of two slots.
        let all = self.budgets.len() + self.feature_keys.0.len() + self.records.keys.len();
        let declared = if self.is_multi_slot { 1 } else { all };
        command.arg(declared + usize::from(self.routing_key.is_some())).arg(&self.routing_key);
        self.write_keys(0..declared, deployment, &mut command);

        let arguments = if lean_script.is_some() { lean::ARGUMENTS } else { general::ARGUMENTS };
        let mut packed = Vec::with_capacity(128);
        packed.put_f64_le(deployment.script_time() as f64);
        packed.put_u8(self.routing_key.is_some().into());
        packed.put_u8(if self.is_multi_slot { arguments + 1 } else { 0 });
        match lean_script {
            Some(_) => self.write_lean_arguments(packed, &mut command),
            None => self.write_general_arguments(packed, may_be_full, &mut command),
        }
        self.write_keys(declared..all, deployment, &mut command);
        command
    }

    /// Appends a range of the batch's keys, which are ordered: budgets, features, records.
    fn write_keys(&self, positions: Range<usize>, deployment: &Deployment, command: &mut Cmd) {
        let mut name = String::new();
        let budgets = self.budgets.iter().map(|(key, budget)| (key, budget.classic_key.as_ref()));
        let others = self.feature_keys.0.iter().chain(self.records.keys.keys());
        let all = budgets.chain(others.map(|key| (key, None)));
        for (key, classic_key) in all.take(positions.end).skip(positions.start) {
            if let Some(classic) = classic_key {
                command.arg(&classic.name[..]);
            } else {
                deployment.keys.write(key, &mut name);
                command.arg(&name);
            }
        }
    }
}
