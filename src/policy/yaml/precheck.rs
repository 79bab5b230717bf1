//! Refuses the YAML that `serde_yaml` would read wrongly or slowly.
//!
//! It has three problems. It resolves aliases to the wrong node after an anchor is defined twice, it takes
//! time quadratic in the nesting depth of brackets, and it builds a whole document before any limit can
//! apply.

use std::sync::LazyLock;

use foldhash::HashSet;
use regex::Regex;

use super::count_items;
use crate::policy::Source;

/// Well above what 32 levels of rules take.
const MAX_BRACKETS: usize = 256;

/// Quoted text, escapes and comments are matched so that brackets and anchors inside them are skipped.
static TOKENS: LazyLock<Regex> = LazyLock::new(|| {
    let tokens =
        r#"(?m)"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\\.|(?:^|[ \t])#.*|^---|[\[\]{}]|&[0-9A-Za-z_-]+"#;
    Regex::new(tokens).expect("the pattern is valid")
});

pub struct Fault {
    /// In bytes from the start of the text.
    pub offset: usize,
    pub cause: String,
}

/// Checks the number of items and the bracket depth. It does not check anchors, because that check would
/// treat all the policies embedded in a Kubernetes manifest as one document.
pub fn precheck_size(text: &str) -> Result<(), Fault> {
    count_items(text, &mut 0)
        .map_err(|offset| Fault { offset, cause: Source::TOO_MANY_ITEMS.to_owned() })?;
    let mut depth = 0_usize;
    for token in TOKENS.find_iter(text) {
        match token.as_str() {
            "[" | "{" if depth == MAX_BRACKETS => {
                let cause = format!("brackets nest at most {MAX_BRACKETS} deep");
                return Err(Fault { offset: token.start(), cause });
            }
            "[" | "{" => depth += 1,
            "]" | "}" => depth = depth.saturating_sub(1),
            "---" => depth = 0,
            _ => {}
        }
    }
    Ok(())
}

pub fn precheck(text: &str) -> Result<(), Fault> {
    precheck_size(text)?;
    if !text.contains('&') {
        return Ok(());
    }
    let mut anchors = HashSet::default();
    for token in TOKENS.find_iter(text) {
        let starts_a_value = || {
            let before = text[..token.start()].trim_end_matches([' ', '\t']);
            before.ends_with([':', '-', '[', '{', ',', '\n'])
        };
        match token.as_str() {
            "---" => anchors.clear(),
            name if name.starts_with('&') && starts_a_value() && !anchors.insert(name) => {
                let cause = format!("the anchor {name} is defined again: give each its own name");
                return Err(Fault { offset: token.start(), cause });
            }
            _ => {}
        }
    }
    Ok(())
}
