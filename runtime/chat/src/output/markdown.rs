//! Follows just enough Markdown to tell a tool call from an example of one.

#[derive(Default)]
pub struct Markdown {
    previous: Option<char>,
    /// The character and length of the fence that opened the block we are in.
    fence: Option<(char, usize)>,
    opened_on_this_line: bool,
    /// The run of fence characters that starts this line, while it lasts.
    run: Option<(char, usize)>,
    line_has_text: bool,
    /// Whether this line has had an odd number of runs of backticks.
    in_code: bool,
}

impl Markdown {
    pub fn push(&mut self, character: char) {
        match &mut self.run {
            Some((mark, length)) if *mark == character => *length += 1,
            None if !self.line_has_text && matches!(character, '`' | '~') => self.run = Some((character, 1)),
            _ => {
                self.end_run();
                // More backticks on the line make it inline code, not a fence.
                if character == '`' && std::mem::take(&mut self.opened_on_this_line) {
                    self.fence = None;
                }
            }
        }
        self.line_has_text = character != '\n' && (self.line_has_text || !character.is_whitespace());
        self.opened_on_this_line &= character != '\n';
        self.in_code = character != '\n' && self.in_code != (character == '`' && self.previous != Some('`'));
        self.previous = Some(character);
    }

    fn end_run(&mut self) {
        let closes_fence = self.closes_fence();
        match (self.run.take(), self.fence) {
            (Some(run @ (_, 3..)), None) => (self.fence, self.opened_on_this_line) = (Some(run), true),
            _ if closes_fence => self.fence = None,
            _ => {}
        }
    }

    pub fn at_line_start(&self) -> bool {
        matches!(self.previous, None | Some('\n'))
    }

    /// Whether inline code has just been opened. A call may follow the backtick that closes it, with no newline.
    pub fn opens_code(&self) -> bool {
        self.previous == Some('`') && self.in_code && !self.closes_fence()
    }

    pub fn in_fence(&self) -> bool {
        self.fence.is_some() && !self.closes_fence()
    }

    fn closes_fence(&self) -> bool {
        self.run.zip(self.fence).is_some_and(|(run, fence)| run.0 == fence.0 && run.1 >= fence.1)
    }
}
