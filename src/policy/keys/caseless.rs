//! `type: caseless`: Unicode's caseless match for identifiers, `toNFKC_Casefold(NFD(X))`.

use icu_casemap::CaseMapper;
use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};
use icu_properties::{
    CodePointSetData,
    props::{ChangesWhenNfkcCasefolded, DefaultIgnorableCodePoint},
};

/// Folds the value and trims white space. Returns `None` if the value needs no change.
pub fn normalize(value: &[u8]) -> Option<Vec<u8>> {
    if value.iter().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()) {
        return None;
    }
    let text = String::from_utf8_lossy(value);
    let changes = CodePointSetData::new::<ChangesWhenNfkcCasefolded>();
    let mut mapped = String::with_capacity(text.len());
    for character in DecomposingNormalizerBorrowed::new_nfd().normalize_iter(text.chars()) {
        if character.is_ascii() || !changes.contains(character) {
            mapped.push(character.to_ascii_lowercase());
        } else {
            mapped.push_str(&nfkc_casefold(character));
        }
    }
    let composed = ComposingNormalizerBorrowed::new_nfc().normalize(&mapped);
    Some(composed.trim().as_bytes()).filter(|&folded| folded != value).map(Vec::from)
}

/// The property `NFKC_Casefold`, which Unicode derives by repeating three steps until nothing changes.
fn nfkc_casefold(character: char) -> String {
    let ignorable = CodePointSetData::new::<DefaultIgnorableCodePoint>();
    let mut text = character.to_string();
    loop {
        let mut folded = CaseMapper::new().fold_string(&text).into_owned();
        folded.retain(|c| !ignorable.contains(c));
        let next = ComposingNormalizerBorrowed::new_nfkc().normalize(&folded);
        if next == text {
            return text;
        }
        text = next.into_owned();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mapping_changes_exactly_the_characters_that_unicode_says_it_does() {
        let changes = CodePointSetData::new::<ChangesWhenNfkcCasefolded>();
        for character in ('\0'..='\u{1ffff}').chain('\u{e0000}'..='\u{e1000}') {
            let is_changed = nfkc_casefold(character) != character.to_string();
            assert_eq!(is_changed, changes.contains(character), "{character:?}");
        }
    }
}
