//! libpq's password file, `~/.pgpass`. Each line is `host:port:database:user:password`.

/// Returns the password of the first line whose four fields are the `wanted` ones, or `*`.
pub fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let fields = fields_of(line);
        let matches =
            fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.into_iter().nth(4).filter(|_| matches)
    })
}

/// A backslash escapes the next character.
fn fields_of(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_line_that_matches_gives_the_password() {
        let text = "# db:*:*:*:no\r\ndb:5432\n\\:\\:1:*:*:ann:a\\:b\\\\\r\n*:5432:*:ann:any\n";
        let find = |host, user| super::find(text, [host, "5432", "bills", user]);
        assert_eq!(find("::1", "ann").as_deref(), Some(r"a:b\"));
        assert_eq!(find("db", "ann").as_deref(), Some("any"));
        assert_eq!(find("db", "bob"), None);
    }
}
