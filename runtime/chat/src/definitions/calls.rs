//! The part of a chat format that describes tool calls.

use serde::Deserialize;

use super::pattern::{Part, Pattern};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calls {
    /// The parser accepts any of these tags, and a grammar writes the first.
    pub open: Vec<String>,
    #[serde(default)]
    pub close: Option<String>,
    /// The whitespace that a grammar writes inside the tags.
    #[serde(default)]
    pub padding: String,
    /// What stands between calls, if that is not the padding.
    #[serde(default)]
    separator: Option<String>,
    /// Whether one pair of tags holds all the calls of a turn.
    #[serde(default)]
    pub grouped: bool,
    /// The opening tag is ordinary text, so it counts only at the start of the content, before an offered tool's name.
    #[serde(default)]
    pub leading: bool,
    /// Whether a turn ends after one call.
    #[serde(default)]
    pub single: bool,
    pub syntax: Syntax,
}

/// What stands between a call's tags. It is read in `output`, and written in `constraint::calls` and `prompt::calls`.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "SyntaxInFile")]
pub enum Syntax {
    /// An object with the function's `name` and its arguments.
    Json {
        arguments_key: String,
        /// One opening tag is followed by a list of such objects.
        list: bool,
        /// A reply that starts with the object needs no opening tag.
        bare: bool,
    },
    Named(Function),
}

/// A header with the function's name, the arguments, and closing markup.
#[derive(Clone, Debug)]
pub struct Function {
    /// The parser takes the first of these that fits, and a grammar writes the first.
    pub header: Vec<Pattern>,
    pub arguments: Arguments,
    pub close: Pattern,
}

#[derive(Clone, Debug)]
pub enum Arguments {
    Json,
    /// Keyword arguments in parentheses.
    Python,
    /// Like JSON without spaces, but keys are bare, and a string is raw text between two of `quote`.
    Quoted {
        quote: String,
        sorted: bool,
    },
    Elements(Elements),
}

/// Each argument has a header with its name, then its value and a closing tag. Strings are raw text.
#[derive(Clone, Debug)]
pub struct Elements {
    pub header: Vec<Pattern>,
    /// If there is one, it stands before JSON, and `header` only before strings. Otherwise the schema gives the type.
    pub json_header: Option<Pattern>,
    pub close: String,
    /// The whitespace after the function's header and after each argument.
    pub padding: String,
    /// A value has lines of its own, and its closing tag may be missing.
    pub own_lines: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
enum SyntaxInFile {
    Json {
        arguments_key: String,
        #[serde(default)]
        list: bool,
        #[serde(default)]
        bare: bool,
    },
    Named {
        header: Vec<Pattern>,
        arguments: ArgumentsInFile,
        #[serde(default)]
        close: Pattern,
    },
    /// Short for `Named` with `Elements` on their own lines.
    Xml { function: Element, parameter: Element },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
enum ArgumentsInFile {
    Json,
    Python,
    Quoted {
        quote: String,
        #[serde(default)]
        sorted: bool,
    },
    Elements {
        header: Vec<Pattern>,
        #[serde(default)]
        json_header: Option<Pattern>,
        close: String,
        #[serde(default)]
        padding: String,
        #[serde(default)]
        own_lines: bool,
    },
}

/// Written as `open`, a name, `name_end`, the content and `close`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Element {
    open: String,
    name_end: String,
    close: String,
}

impl From<SyntaxInFile> for Syntax {
    fn from(syntax: SyntaxInFile) -> Syntax {
        match syntax {
            SyntaxInFile::Json { arguments_key, list, bare } => Syntax::Json { arguments_key, list, bare },
            SyntaxInFile::Named { header, arguments, close } => {
                let arguments = match arguments {
                    ArgumentsInFile::Json => Arguments::Json,
                    ArgumentsInFile::Python => Arguments::Python,
                    ArgumentsInFile::Quoted { quote, sorted } => Arguments::Quoted { quote, sorted },
                    ArgumentsInFile::Elements { header, json_header, close, padding, own_lines } => {
                        Arguments::Elements(Elements { header, json_header, close, padding, own_lines })
                    }
                };
                Syntax::Named(Function { header, arguments, close })
            }
            SyntaxInFile::Xml { function, parameter } => {
                let header = |open, name_end| vec![Pattern(vec![Part::Text(open), Part::Name, Part::Text(name_end)])];
                let arguments = Arguments::Elements(Elements {
                    header: header(parameter.open, parameter.name_end),
                    json_header: None,
                    close: parameter.close,
                    padding: "\n".into(),
                    own_lines: true,
                });
                let close = Pattern(vec![Part::Text(function.close)]);
                Syntax::Named(Function { header: header(function.open, function.name_end), arguments, close })
            }
        }
    }
}

pub(super) fn check_tags<'a>(tags: impl IntoIterator<Item = &'a str>) -> Result<(), String> {
    match tags.into_iter().any(|tag| tag.is_empty() || tag.starts_with(char::is_whitespace)) {
        true => Err("a tag may not be empty or start with whitespace".into()),
        false => Ok(()),
    }
}

impl Calls {
    pub(super) fn check(&self) -> Result<(), String> {
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(rule.to_owned()) };
        require(!self.open.is_empty(), "`calls.open` must list at least one tag")?;
        check_tags(self.open.iter().chain(&self.close).map(String::as_str))?;
        require(self.padding.trim().is_empty(), "`calls.padding` must be whitespace")?;
        let is_blank = self.separator().trim().is_empty();
        require(self.grouped || is_blank, "`calls.separator` must be whitespace, unless the calls are `grouped`")?;
        let Syntax::Named(function) = &self.syntax else {
            return require(!self.grouped && !self.leading, "`Json` has `list` and `bare` for `grouped` and `leading`");
        };
        let check_header = |patterns: &[Pattern]| {
            let is_named = !patterns.is_empty() && patterns.iter().all(|pattern| pattern.names() == 1);
            require(is_named, "a `header` must list at least one pattern, each with one `{name}`")?;
            require(patterns.iter().flat_map(Pattern::texts).all(|text| !text.is_empty()), "a tag may not be empty")
        };
        check_header(&function.header)?;
        require(function.close.names() == 0, "a function's `close` cannot have `{name}`")?;
        match &function.arguments {
            Arguments::Json | Arguments::Python => Ok(()),
            Arguments::Quoted { quote, .. } => check_tags([quote.as_str()]),
            Arguments::Elements(elements) => {
                check_header(&elements.header)?;
                elements.json_header.iter().try_for_each(|pattern| check_header(std::slice::from_ref(pattern)))?;
                let is_closed = |pattern: &Pattern| {
                    let name_end = pattern.0.iter().skip_while(|part| **part != Part::Name).nth(1);
                    matches!((name_end, pattern.0.last()), (Some(Part::Text(_)), Some(Part::Text(_))))
                };
                require(elements.headers().all(is_closed), "an argument's header needs text after `{name}` and last")?;
                require(function.close.0.len() == 1, "with `Elements`, the function's `close` must be one tag")?;
                require(elements.padding.trim().is_empty(), "the `padding` of `Elements` must be whitespace")?;
                check_tags(elements.headers().map(Pattern::lead).chain([function.close.lead(), &elements.close]))
            }
        }
    }

    pub fn separator(&self) -> &str {
        self.separator.as_ref().unwrap_or(&self.padding)
    }

    /// All the markup that a call can hold.
    pub fn tags(&self) -> Vec<&str> {
        let mut tags = Vec::from_iter(self.open.iter().chain(&self.close).chain(&self.separator).map(String::as_str));
        if let Syntax::Named(function) = &self.syntax {
            tags.extend(function.header.iter().chain([&function.close]).flat_map(Pattern::texts));
            match &function.arguments {
                Arguments::Json | Arguments::Python => {}
                Arguments::Quoted { quote, .. } => tags.push(quote),
                Arguments::Elements(elements) => {
                    tags.extend(elements.headers().flat_map(Pattern::texts).chain([elements.close.as_str()]))
                }
            }
        }
        tags
    }

    /// Whether a call is told from text by its place at the start of the content.
    pub fn is_bare(&self) -> bool {
        self.leading || matches!(self.syntax, Syntax::Json { bare: true, .. })
    }
}

impl Elements {
    pub fn headers(&self) -> impl Iterator<Item = &Pattern> {
        self.header.iter().chain(&self.json_header)
    }

    /// What stands between a value and the markup on either side.
    pub fn margin(&self) -> &'static str {
        if self.own_lines { "\n" } else { "" }
    }
}
