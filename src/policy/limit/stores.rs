//! The names of stores. A policy refers to a store only by name.

use crate::policy::{Origin, Problem, yaml::node::Record};

/// The store of every limit that names none.
pub const DEFAULT_STORE: &str = "default";

const MAX_NAME_BYTES: usize = 64;

#[derive(Debug)]
pub struct StoreName {
    pub name: String,
    /// Where the first limit that uses this store names it.
    pub origin: Origin,
}

/// Validates a store name and converts it to lower case. The error does not quote the text, which could be a
/// URL with a password.
pub fn read_store_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    match is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        true => Ok(name),
        false => Err("a store's name is up to 64 letters, digits, dots, hyphens and underscores"),
    }
}

/// Returns the index of a limit's store in `stores`, adding it if it is new, or `None` for the default store.
pub fn enter(stores: &mut Vec<StoreName>, limit: &Record) -> Result<Option<usize>, Problem> {
    let Some(field) = limit.get("store") else { return Ok(None) };
    let name = read_store_name(field.text()).map_err(|cause| field.origin.problem(cause))?;
    if name == DEFAULT_STORE {
        return Ok(None);
    }
    Ok(Some(stores.iter().position(|known| known.name == name).unwrap_or_else(|| {
        stores.push(StoreName { name, origin: field.origin.clone() });
        stores.len() - 1
    })))
}
