//! The bits of Python that templates were written against, and that models learned from.

mod json;
mod literal;

pub use json::{JsonStyle, dumps, float};
pub use literal::{AFTER_RAW_TEXT, BARE_KEY, Literal, is_bare_key};

/// Whether `str.strip` removes the character.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}
