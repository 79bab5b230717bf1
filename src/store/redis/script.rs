//! The Lua files, joined into one script.

use std::sync::LazyLock;

#[cfg(not(test))]
macro_rules! clock {
    () => {
        include_str!("lua/clock.lua")
    };
}

#[cfg(test)]
macro_rules! clock {
    () => {
        "local now = tonumber(ARGV[#ARGV])\n"
    };
}

/// An algorithm's file becomes a function, under the number of its `Kind`.
macro_rules! module {
    ($number:literal, $file:literal) => {
        concat!("modules[", $number, "] = function()\n", include_str!($file), "end\n")
    };
}

const SOURCE: &str = concat!(
    clock!(),
    include_str!("lua/arithmetic.lua"),
    module!(1, "lua/fixed_window.lua"),
    module!(2, "lua/sliding_counter.lua"),
    module!(3, "lua/bucket.lua"),
    module!(4, "lua/sliding_log.lua"),
    module!(5, "lua/concurrency.lua"),
    include_str!("lua/budgets.lua"),
    include_str!("lua/decide.lua"),
);

pub const RESERVATIONS: &str = concat!(clock!(), include_str!("lua/reservations.lua"));

static SHA: LazyLock<String> = LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// The start of a call to the script. `EVAL` also loads it, on just the node that lacks it.
pub fn command(with_source: bool) -> redis::Cmd {
    let mut command = redis::Cmd::with_capacity(64, 2048);
    match with_source {
        true => command.arg("EVAL").arg(SOURCE),
        false => command.arg("EVALSHA").arg(&*SHA),
    };
    command
}
