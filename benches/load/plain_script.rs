//! The token bucket that anyone would write, called straight from here: the floor for a lone call.

use std::{thread, time::Duration};

use anyhow::Result;

use crate::{
    support::process::now,
    wire::{Pace, Tally},
};

const SOURCE: &str = "\
local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6
local state = redis.call('HMGET', KEYS[1], 'tokens', 'at')
local tokens = math.min(ARGV[1], (state[1] or ARGV[1]) + (now - (state[2] or now)) * ARGV[2])
if tokens < 1 then return 0 end
redis.call('HSET', KEYS[1], 'tokens', tokens - 1, 'at', now); return redis.call('EXPIRE', KEYS[1], 3600)";

pub struct ScriptClient {
    connection: redis::Connection,
    values: u32,
}

impl ScriptClient {
    pub fn connect(url: &str, values: u32) -> Result<Self> {
        Ok(Self { connection: redis::Client::open(url)?.get_connection()?, values })
    }

    /// One call is in flight, whatever the pace.
    pub fn run(&mut self, pace: Pace, time: Duration) -> Result<Tally> {
        let (script, started, mut tally) = (redis::Script::new(SOURCE), now(), Tally::default());
        while started.elapsed() < time {
            let number = tally.latencies.len() as u32;
            let due = match pace {
                Pace::Closed(_) => now(),
                Pace::Fixed(rate) => started + Duration::from_secs_f64(f64::from(number) / rate),
            };
            thread::sleep(due.saturating_duration_since(now()));
            let mut call = script.key(format!("v{}", number % self.values));
            let allowed: bool =
                call.arg(1_000_000_000).arg(277_778).invoke(&mut self.connection)?;
            tally.denied += u64::from(!allowed);
            tally.latencies.push(due.elapsed());
        }
        Ok(tally)
    }
}
