//! Rewrites the script for a batch of sweeps under one limit, which is what a lone call is.
//!
//! Making the meter's functions and a table of parameters costs Redis as much as deciding that call. So each
//! function's body is put where it is called, and each field becomes a local. This reads Lua only as
//! far as the project's own files need:
//!
//! - a function starts and ends at the margin;
//! - a call is a line of its own, with or without an assignment;
//! - no `return` stands in a loop, since it becomes a `break`.

use regex::{Captures, Regex};

use super::layout;

/// `basics` and `steps` are the pieces before and after the meter's file.
pub fn sweeps(basics: &str, meter: &str, steps: &str, with_write: bool) -> String {
    let meter = without_tables(meter);
    let steps = layout::terms_as_locals(&steps.replace("terms.kind.", "kind_"));
    let mut source =
        [basics, &layout::read_only_terms(), "local all_terms\n", &meter, &steps].concat();
    let write = with_write.then_some("write");
    let names = ["kind_refund", "kind_open", "kind_charge", "kind_close", "decide_sweep"];
    for name in names.into_iter().chain(write) {
        source = inline(&source, name);
    }
    ["read_terms", "divide"].into_iter().fold(source, without_if_unused)
}

/// A meter's file, with its members as `kind_NAME` and its state as `state_NAME`.
fn without_tables(meter: &str) -> String {
    let head = regex(r"local (\w+) = \{ blank = (.*) \}\nlocal (.*) = ");
    let (_, [table, blank, state]) = head.captures(meter).expect("a small meter").extract();
    let meter = meter
        .replace(&format!("{table} = {{ blank = {blank} }}"), &format!("kind_blank = {blank}"))
        .replace(&format!("{table}."), "kind_")
        .replace(&format!("\nreturn {table}\n"), "\n");
    // The sweep's own locals would hide those of the same name.
    let state = regex(&format!(r"\b({})\b", state.replace(", ", "|")));
    state.replace_all(&layout::terms_as_locals(&meter), "state_$1").into_owned()
}

fn inline(source: &str, name: &str) -> String {
    let definition = definition_of(name);
    let (_, [parameters, body]) = definition.captures(source).expect("a function").extract();
    let body = regex(r"(?m)^( *)return (.*)$").replace_all(body, "${1}out1, out2, out3 = $2 break");
    let calls = regex(&format!(r"(?m)^ *(?:(\w.*) = )?{name}\((.*)\)$"));
    let expand = |call: &Captures| {
        let given = match parameters {
            "" => String::new(),
            _ => format!("local {parameters} = {}\n", &call[2]),
        };
        let block = format!("repeat {given}{body}until true");
        match call.get(1) {
            None => block,
            Some(targets) => {
                format!(
                    "do local out1, out2, out3 {block} {} = out1, out2, out3 end",
                    targets.as_str()
                )
            }
        }
    };
    calls.replace_all(&definition.replace(source, ""), expand).into_owned()
}

fn without_if_unused(source: String, name: &str) -> String {
    let rest = definition_of(name).replace(&source, "");
    if rest.contains(&format!("{name}(")) { source } else { rest.into_owned() }
}

fn definition_of(name: &str) -> Regex {
    regex(&format!(r"(?ms)^(?:local )?function {name}\((.*?)\)\n(.*?)^end\n"))
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a fixed pattern")
}
