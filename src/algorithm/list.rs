//! The list of all meters, each with the algorithms that it implements.
//!
//! To add a meter, add an entry here and three files named after the entry's module:
//!
//! - `algorithm/NAME.rs`, whose type implements the two traits in `state.rs`;
//! - `store/redis/scripts/meters/NAME.lua`, the Lua version, which `make_meter` in `general.lua` must
//!   include;
//! - `algorithm/cases/NAME.txt`, timelines that the tests run on both versions.

/// Invokes the macro `$then` with the list. Each entry gives the meter's type, its number (which is part of
/// every budget's key in Redis) and its module. The brackets list its algorithms, each with its name in a
/// policy and any setting of its own, with the default.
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
