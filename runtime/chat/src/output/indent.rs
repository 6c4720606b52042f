//! Ends a completion where its block of code ends: before the first later line that is indented too little.

pub struct IndentFilter {
    min_indent: usize,
    /// The whitespace that starts the current line, until the line has text. `None` on the first line too.
    held: Option<String>,
    has_ended: bool,
}

impl IndentFilter {
    pub fn new(min_indent: usize) -> Self {
        IndentFilter { min_indent, held: None, has_ended: false }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Returns the text that is now known to come before the end.
    pub fn push(&mut self, text: &str) -> String {
        let mut passed = String::new();
        for character in text.chars() {
            match (&mut self.held, character) {
                _ if self.has_ended => break,
                (Some(indent), ' ' | '\t') => indent.push(character),
                (Some(indent), _) if indent.len() < self.min_indent && !character.is_whitespace() => {
                    (self.held, self.has_ended) = (None, true);
                }
                _ => {
                    passed += &self.flush();
                    passed.push(character);
                    self.held = (character == '\n' && self.min_indent > 0).then(String::new);
                }
            }
        }
        passed
    }

    pub fn flush(&mut self) -> String {
        self.held.take().unwrap_or_default()
    }
}
