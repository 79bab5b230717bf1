//! The one list of meters, each with the algorithms that it keeps.
//!
//! A new algorithm is an entry here and the three files that the entry's module name stands for. The
//! build fails until all of them exist:
//!
//! - `algorithm/NAME.rs`, whose type implements the two traits of `state.rs`;
//! - `store/redis/lua/meters/NAME.lua`, its twin;
//! - `algorithm/cases/NAME.txt`, timelines that the tests run on both.

/// Calls a macro with the list. An entry gives the meter's type, its number (which is part of every
/// key in Redis) and its module, and then each algorithm's name in a policy, with its own settings
/// and their defaults.
macro_rules! with_every_meter {
    ($then:ident) => {
        $then! {
            FixedWindow = 1 in fixed_window [FixedWindow "fixed_window"]
            SlidingLog = 4 in sliding_log [SlidingLog "sliding_log"]
            SlidingCounter = 2 in sliding_counter [SlidingCounter "sliding_counter"]
            Bucket = 3 in bucket [
                TokenBucket "token_bucket" { burst: Option<u64> = None }
                Gcra "gcra" { burst: u64 = 1 }
                LeakyBucket "leaky_bucket" { max_delay: u64 = 0 }
            ]
            Concurrency = 5 in concurrency [Concurrency "concurrency"]
        }
    };
}

pub(crate) use with_every_meter;
