//! From a gap in a file to the text of its prompt.

use crate::definitions::InfillTokens;
use crate::job::Infill;
use crate::tokenizer::Tokenizer;

/// Clients name neither the repository nor the file with the gap, but the models were trained with both.
const REPOSITORY: &str = "project";
const FILE: &str = "file";

/// The text still holds the shield's marks.
pub fn render(gap: &Infill, tokens: &InfillTokens, tokenizer: &Tokenizer) -> String {
    let known = |spelling: &Option<String>| spelling.clone().filter(|spelling| tokenizer.added_id(spelling).is_some());
    let shielded = |parts: &[&str]| tokenizer.shield.text(&parts.concat());
    let mut text = String::new();
    match known(&tokens.file).filter(|_| !gap.files.is_empty()) {
        Some(separator) => {
            text.extend(known(&tokens.repository).map(|token| format!("{token}{REPOSITORY}\n")));
            text.extend(gap.files.iter().map(|(name, file)| separator.clone() + &shielded(&[name, "\n", file])));
            text += &format!("{separator}{FILE}\n");
        }
        None => text.extend(gap.files.iter().map(|(_, file)| shielded(&[file, "\n\n"]))),
    }
    let mut sides = [(&tokens.prefix, &gap.prefix), (&tokens.suffix, &gap.suffix)];
    if tokens.suffix_first {
        sides.reverse();
    }
    text.extend(sides.map(|(token, side)| token.clone() + &shielded(&[side])));
    text + tokens.middle.as_deref().unwrap_or_default() + &shielded(&[&gap.begun])
}
