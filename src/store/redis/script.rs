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

pub const SOURCE: &str = concat!(
    clock!(),
    include_str!("lua/arithmetic.lua"),
    module!(1, "lua/fixed_window.lua"),
    module!(2, "lua/sliding_counter.lua"),
    module!(3, "lua/bucket.lua"),
    module!(4, "lua/sliding_log.lua"),
    include_str!("lua/budgets.lua"),
    include_str!("lua/decide.lua"),
);

pub static SHA: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());
