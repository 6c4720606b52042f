//! A context-free grammar over regular expressions, built within a budget of work.

use std::collections::HashMap;

use llguidance::api::GrammarInit;
use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::{self, SymbolProps};

use crate::job::Cancellation;

/// A step is about the work of visiting one keyword, or of building one node of a regular expression.
const MAX_STEPS: u64 = 20_000_000;
/// What a symbol costs in steps, which bounds the memory of a grammar.
const SYMBOL_STEPS: u64 = 40;
/// llguidance numbers symbols in 16 bits.
const MAX_SYMBOLS: usize = 60_000;
/// For deciding whether one regular expression matches anything.
const REGEX_FUEL: u64 = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symbol(usize);

enum Node {
    /// A lazy lexeme ends at its first match, and any other takes all the text that it can.
    Lexeme {
        regex: RegexAst,
        lazy: bool,
    },
    Token(u32),
    /// Alternatives, each a sequence. A rule with none matches nothing.
    Rule(Vec<Vec<Symbol>>),
}

pub struct Grammar<'a> {
    nodes: Vec<Node>,
    literals: HashMap<String, Symbol>,
    tokens: HashMap<u32, Symbol>,
    /// Symbols that must, or must not, match some text, each with the error if that fails.
    expectations: Vec<(Symbol, bool, String)>,
    steps: u64,
    cancellation: &'a Cancellation,
}

pub fn regex(source: &str) -> RegexAst {
    RegexAst::Regex(source.into())
}

pub fn literal(text: &str) -> RegexAst {
    RegexAst::Literal(text.into())
}

pub fn any_text() -> RegexAst {
    regex("(?s:.*)")
}

/// The texts that hold a match of `part`.
pub fn containing(part: RegexAst) -> RegexAst {
    RegexAst::Concat(vec![any_text(), part, any_text()])
}

impl<'a> Grammar<'a> {
    pub fn new(cancellation: &'a Cancellation) -> Self {
        Grammar {
            nodes: Vec::new(),
            literals: HashMap::new(),
            tokens: HashMap::new(),
            expectations: Vec::new(),
            steps: 0,
            cancellation,
        }
    }

    /// Every loop that a schema can make long calls this, and so ends when the client leaves.
    pub fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps += steps as u64;
        if self.steps + SYMBOL_STEPS * self.nodes.len() as u64 > MAX_STEPS {
            return Err(format!("it takes more than the limit of {MAX_STEPS} steps to compile"));
        }
        self.cancellation.check()
    }

    /// Whether any text matches. A lexeme that none does would lead the model into a dead end.
    pub fn can_match(&mut self, regex: &RegexAst) -> Result<bool, String> {
        let mut builder = RegexBuilder::new();
        let expression = builder.mk(regex).map_err(|error| error.to_string())?;
        self.spend(builder.exprset().cost() as usize + 100)?;
        if builder.exprset().is_positive(expression) {
            return Ok(true);
        }
        let too_complex = |_| "the limits on one of its strings or numbers are too complex together".to_owned();
        let mut compiled = builder.into_regex_limited(expression, REGEX_FUEL).map_err(too_complex)?;
        self.spend(compiled.cost() as usize)?;
        Ok(!compiled.always_empty())
    }

    fn push(&mut self, node: Node) -> Symbol {
        self.nodes.push(node);
        Symbol(self.nodes.len() - 1)
    }

    pub fn lexeme(&mut self, regex: RegexAst) -> Symbol {
        self.push(Node::Lexeme { regex, lazy: false })
    }

    pub fn lazy_lexeme(&mut self, regex: RegexAst) -> Symbol {
        self.push(Node::Lexeme { regex, lazy: true })
    }

    pub fn token(&mut self, token: u32) -> Symbol {
        let symbol = self.tokens.get(&token).copied().unwrap_or_else(|| self.push(Node::Token(token)));
        *self.tokens.entry(token).or_insert(symbol)
    }

    pub fn text(&mut self, text: &str) -> Symbol {
        if let Some(&known) = self.literals.get(text) {
            return known;
        }
        let symbol = if text.is_empty() { self.sequence([]) } else { self.lexeme(literal(text)) };
        *self.literals.entry(text.into()).or_insert(symbol)
    }

    pub fn rule(&mut self, alternatives: Vec<Vec<Symbol>>) -> Symbol {
        self.push(Node::Rule(alternatives))
    }

    /// Gives an earlier rule its alternatives, which may refer to it.
    pub fn define(&mut self, rule: Symbol, alternatives: Vec<Vec<Symbol>>) {
        self.nodes[rule.0] = Node::Rule(alternatives);
    }

    pub fn sequence(&mut self, symbols: impl Into<Vec<Symbol>>) -> Symbol {
        self.rule(vec![symbols.into()])
    }

    pub fn optional(&mut self, symbol: Symbol) -> Symbol {
        self.rule(vec![vec![], vec![symbol]])
    }

    /// Counts are written in binary, so the grammar grows with their logarithm.
    pub fn repeat(&mut self, item: Symbol, min: usize, max: Option<usize>) -> Symbol {
        let (mut symbols, mut power, mut left) = (Vec::new(), item, min);
        while left > 0 {
            symbols.extend((left % 2 == 1).then_some(power));
            (power, left) = (self.sequence([power, power]), left / 2);
        }
        symbols.push(match max {
            Some(max) if max < min => self.rule(Vec::new()),
            Some(max) => self.at_most(item, max - min),
            None => {
                let any = self.rule(Vec::new());
                self.define(any, vec![vec![], vec![any, item]]);
                any
            }
        });
        self.sequence(symbols)
    }

    fn at_most(&mut self, item: Symbol, count: usize) -> Symbol {
        if count == 0 {
            return self.sequence([]);
        }
        if count.is_multiple_of(2) {
            let others = self.at_most(item, count - 1);
            return self.rule(vec![vec![], vec![item, others]]);
        }
        let pair = self.sequence([item, item]);
        let pairs = self.at_most(pair, count / 2);
        self.rule(vec![vec![pairs], vec![pairs, item]])
    }

    pub fn expect(&mut self, symbol: Symbol, matches_something: bool, error: String) {
        self.expectations.push((symbol, matches_something, error));
    }

    /// For each symbol, whether it matches some text.
    fn productive(&self) -> Vec<bool> {
        let (mut users, mut missing, mut ready) = (vec![Vec::new(); self.nodes.len()], Vec::new(), Vec::new());
        for (index, node) in self.nodes.iter().enumerate() {
            let Node::Rule(alternatives) = node else {
                ready.push(index);
                continue;
            };
            for symbols in alternatives {
                symbols.iter().for_each(|symbol| users[symbol.0].push((index, missing.len())));
                missing.push(symbols.len());
                ready.extend(symbols.is_empty().then_some(index));
            }
        }
        let mut productive = vec![false; self.nodes.len()];
        while let Some(index) = ready.pop() {
            productive[index] = true;
            for (rule, alternative) in std::mem::take(&mut users[index]) {
                missing[alternative] -= 1;
                ready.extend((missing[alternative] == 0).then_some(rule));
            }
        }
        productive
    }

    /// The part that `start` reaches, without the alternatives that cannot be completed.
    pub fn finish(mut self, start: Symbol) -> Result<GrammarInit, String> {
        self.expect(start, true, "nothing satisfies it".into());
        let productive = self.productive();
        if let Some((.., error)) = self.expectations.iter().find(|(symbol, wanted, _)| productive[symbol.0] != *wanted)
        {
            return Err(error.clone());
        }
        let mut lexer = LexerSpec::new().map_err(text_of)?;
        lexer.setup_lexeme_class(RegexAst::NoMatch).map_err(text_of)?;
        lexer.regex_builder.unicode(true).utf8(true);
        let mut grammar = earley::Grammar::new(None);
        let root = grammar.fresh_symbol_ext("start", SymbolProps { is_start: true, ..SymbolProps::default() });
        let fresh = |grammar: &mut earley::Grammar, symbol: Symbol| {
            grammar.fresh_symbol_ext(&symbol.0.to_string(), SymbolProps::default())
        };
        let first = fresh(&mut grammar, start);
        grammar.add_rule(root, vec![first]).map_err(text_of)?;
        let (mut known, mut waiting) = (HashMap::from([(start, first)]), vec![start]);
        while let Some(symbol) = waiting.pop() {
            let (own, cost) = (known[&symbol], lexer.cost());
            let lexeme = match std::mem::replace(&mut self.nodes[symbol.0], Node::Rule(Vec::new())) {
                Node::Token(token) => Some(lexer.add_special_token(String::new(), vec![token..=token])),
                Node::Lexeme { regex, lazy: false } => {
                    Some(lexer.add_greedy_lexeme(String::new(), regex, false, None, usize::MAX))
                }
                Node::Lexeme { regex, lazy: true } => {
                    Some(lexer.add_rx_and_stop(String::new(), regex, RegexAst::EmptyString, true, usize::MAX, false))
                }
                Node::Rule(alternatives) => {
                    for symbols in alternatives.iter().filter(|all| all.iter().all(|symbol| productive[symbol.0])) {
                        let place = |&symbol: &Symbol| {
                            *known.entry(symbol).or_insert_with(|| {
                                waiting.push(symbol);
                                fresh(&mut grammar, symbol)
                            })
                        };
                        let symbols = symbols.iter().map(place).collect();
                        grammar.add_rule(own, symbols).map_err(text_of)?;
                    }
                    None
                }
            };
            if let Some(lexeme) = lexeme {
                grammar.make_terminal(own, lexeme.map_err(text_of)?, &lexer).map_err(text_of)?;
            }
            self.spend((lexer.cost() - cost) as usize)?;
            if grammar.num_symbols() > MAX_SYMBOLS {
                return Err(format!("its grammar has more than the limit of {MAX_SYMBOLS} symbols"));
            }
        }
        Ok(GrammarInit::Internal(grammar, lexer))
    }
}

fn text_of(error: impl std::fmt::Display) -> String {
    error.to_string()
}
