//! Compiles grammars against a vocabulary.

use std::sync::Arc;

use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::demand::Demand;
use super::grammar::Grammar;
use crate::job::Cancellation;
use crate::tokenizer::Tokenizer;

/// llguidance recurses along regular expressions, which are as deep as a number has digits.
const STACK_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 300;

pub struct Compiler(ParserFactory);

impl Compiler {
    /// Indexes the whole vocabulary, so it is made once.
    pub fn new(tokenizer: &Tokenizer) -> Result<Compiler, String> {
        let size = tokenizer.size() as u32;
        let ends: Vec<u32> = tokenizer.end_tokens.iter().copied().filter(|&token| token < size).collect();
        let &end = ends.first().ok_or("the model has no end token")?;
        let spelling = |token: u32| {
            let is_control = tokenizer.is_special(token) || ends.contains(&token);
            [if is_control { &[TokTrie::SPECIAL_TOKEN_MARKER][..] } else { &[] }, tokenizer.bytes(token)].concat()
        };
        let trie = TokTrie::from(&TokRxInfo::new(size, end), &Vec::from_iter((0..size).map(spelling)));
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // llguidance's own messages quote the reply, which no log may hold.
        limits.verbose_errors = false;
        // Its default limits end a reply at a few hundred optional properties. These hold the largest object allowed.
        (limits.max_items_in_row, limits.step_max_items) = (50_000, 1_000_000);
        (limits.initial_lexer_fuel, limits.step_lexer_fuel) = (10_000_000, 2_000_000);
        Ok(Compiler(factory))
    }

    /// Also takes the first step, where llguidance's own limits show.
    pub fn compile(
        &self,
        demand: &Demand,
        tokenizer: &Tokenizer,
        cancellation: &Cancellation,
    ) -> Result<Matcher, String> {
        let compile = || {
            let mut grammar = Grammar::new(cancellation);
            let start = demand.write(&mut grammar, tokenizer)?;
            let mut matcher = Matcher::new(self.0.create_parser_from_init_default(grammar.finish(start)?));
            cancellation.check()?;
            matcher.compute_mask().map_err(|error| error.to_string())?;
            Ok(matcher.into_cancellable())
        };
        let compiled: Result<_, String> = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|error| error.to_string())?.join().unwrap_or_else(|_| Err("it does not compile".into()))
        });
        compiled.map_err(|cause| {
            let line = cause.lines().next().unwrap_or_default();
            line[..line.floor_char_boundary(MAX_ERROR_BYTES)].into()
        })
    }

    /// Tokens that print exactly this text, which a tokenizer's own may not.
    pub fn spell(&self, text: &str) -> Vec<u32> {
        self.0.tok_env().tok_trie().greedy_tokenize(text.as_bytes())
    }
}
