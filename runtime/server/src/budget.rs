//! Closes the reasoning once it has used its budget of tokens.

use std::collections::VecDeque;
use std::sync::Arc;

use sinter_engine::Constraint;

use crate::TextModel;
use crate::output::{StopFilter, THINK_CLOSE, Utf8Stream};

pub struct ThinkingBudget {
    model: Arc<TextModel>,
    tokens_left: usize,
    /// What is still to be forced when the budget is spent.
    closing: VecDeque<u32>,
    text: Utf8Stream,
    own_close: StopFilter,
}

impl ThinkingBudget {
    pub fn new(model: Arc<TextModel>, tokens: usize, closing: Vec<u32>) -> Self {
        let own_close = StopFilter::new(vec![THINK_CLOSE.into()]);
        ThinkingBudget { model, tokens_left: tokens, closing: closing.into(), text: Utf8Stream::default(), own_close }
    }
}

impl Constraint for ThinkingBudget {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        Ok(self.closing.front().filter(|_| self.tokens_left == 0).map(|&token| {
            let mut words = vec![0; token as usize / 32];
            words.push(1 << (token % 32));
            words
        }))
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        if self.tokens_left == 0 {
            self.closing.pop_front();
            return Ok(());
        }
        self.tokens_left -= 1;
        self.own_close.push(&self.text.push(self.model.tokenizer.bytes(token)));
        if self.own_close.matched().is_some() {
            self.tokens_left = 0;
            self.closing.clear();
        }
        Ok(())
    }
}
