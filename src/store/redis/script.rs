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

pub const SOURCE: &str = concat!(
    clock!(),
    include_str!("lua/arithmetic.lua"),
    include_str!("lua/fixed_window.lua"),
    include_str!("lua/sliding_counter.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/sliding_log.lua"),
    include_str!("lua/decide.lua"),
);

pub static SHA: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());
