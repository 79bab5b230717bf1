//! `--admin-users-file`: a line for each token, as `NAME read|write TOKEN`, and perhaps `domains=A,B`.

use std::{collections::HashSet, path::Path};

use anyhow::{Context, Result, bail, ensure};

use crate::{access::Domains, tls::read_secret};

const BOUND: &str = "domains=";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Read,
    Write,
}

pub struct User {
    pub name: String,
    pub role: Role,
    /// What it may read and change.
    pub domains: Domains,
    /// The token's hash. Hashes compare in constant time, whatever the tokens' lengths.
    pub token: blake3::Hash,
}

pub fn digest(token: &str) -> blake3::Hash {
    blake3::hash(token.trim().as_bytes())
}

/// No error quotes the file, since any of its words may be a token.
pub fn read_users(file: &Path) -> Result<Vec<User>> {
    let (mut users, mut tokens) = (Vec::new(), HashSet::new());
    for (number, line) in (1..).zip(read_secret(file)?.lines()) {
        let at = || format!("{}:{number}", file.display());
        let mut words: Vec<_> = line.split_whitespace().collect();
        // The third word is the token, which may start with `#`.
        let comment = words.iter().skip(3).position(|word| word.starts_with('#'));
        words.truncate(comment.map_or(words.len(), |at| at + 3));
        let is_bound = |word: &mut &str| {
            word.get(..BOUND.len()).is_some_and(|start| start.eq_ignore_ascii_case(BOUND))
        };
        let bound = words.pop_if(is_bound).map(|word| &word[BOUND.len()..]);
        let (name, role, token) = match words[..] {
            [] if bound.is_none() => continue,
            [first, ..] if first.starts_with('#') => continue,
            [name, role, token] if role.eq_ignore_ascii_case("read") => (name, Role::Read, token),
            [name, role, token] if role.eq_ignore_ascii_case("write") => (name, Role::Write, token),
            _ => bail!(
                "{}: expected a name, then read or write, then a token, and perhaps domains=A,B",
                at()
            ),
        };
        let domains = bound.map_or(Some(Domains::all()), |list| {
            Domains::of(list.split(',').map(Into::into).collect())
        });
        let domains =
            domains.with_context(|| format!("{}: a name in domains= is empty or quoted", at()))?;
        let token = digest(token);
        ensure!(tokens.insert(token), "{}: this token is listed twice", at());
        users.push(User { name: name.to_owned(), role, domains, token });
    }
    Ok(users)
}
