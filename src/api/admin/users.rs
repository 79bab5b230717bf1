//! `--admin-users-file`: a line for each token, as `NAME read|write TOKEN`.

use std::{collections::HashSet, path::Path};

use anyhow::{Result, bail, ensure};

use crate::tls::read_secret;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Read,
    Write,
}

pub struct User {
    pub name: String,
    pub role: Role,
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
        let (name, role, token) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] => continue,
            [first, ..] if first.starts_with('#') => continue,
            [name, role, token] if role.eq_ignore_ascii_case("read") => (name, Role::Read, token),
            [name, role, token] if role.eq_ignore_ascii_case("write") => (name, Role::Write, token),
            _ => bail!("{}: expected a name, then read or write, then a token", at()),
        };
        let token = digest(token);
        ensure!(tokens.insert(token), "{}: this token is there twice", at());
        users.push(User { name: name.to_owned(), role, token });
    }
    Ok(users)
}
