//! The structure of model and block files. Strings hold expressions, which are parsed when they are evaluated.

use serde::Deserialize;

use crate::Role;
use crate::source::{Entries, Text, Version};

/// `Model(..)` has `main`; `Blocks(..)` only lends definitions to the files that import it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'a"))]
pub(crate) enum File<'a> {
    Model {
        #[serde(rename = "version")]
        _version: Version,
        #[serde(default)]
        matches: Vec<Text<'a>>,
        #[serde(default)]
        imports: Vec<Text<'a>>,
        #[serde(default)]
        params: Entries<'a, Text<'a>>,
        #[serde(default)]
        requires: Entries<'a, Text<'a>>,
        #[serde(default)]
        lifts: Vec<Text<'a>>,
        #[serde(default)]
        functions: Entries<'a, Text<'a>>,
        #[serde(default)]
        blocks: Entries<'a, Block<'a>>,
        #[serde(default)]
        entries: Entries<'a, Entry<'a>>,
        config_keys: Option<ConfigKeys<'a>>,
        #[serde(default)]
        context_limits: Entries<'a, Text<'a>>,
        images: Option<Images<'a>>,
        #[serde(default)]
        main: Entries<'a, Step<'a>>,
    },
    Blocks {
        #[serde(rename = "version")]
        _version: Version,
        #[serde(default)]
        imports: Vec<Text<'a>>,
        #[serde(default)]
        params: Entries<'a, Text<'a>>,
        #[serde(default)]
        requires: Entries<'a, Text<'a>>,
        #[serde(default)]
        lifts: Vec<Text<'a>>,
        #[serde(default)]
        functions: Entries<'a, Text<'a>>,
        #[serde(default)]
        blocks: Entries<'a, Block<'a>>,
        #[serde(default)]
        entries: Entries<'a, Entry<'a>>,
        config_keys: Option<ConfigKeys<'a>>,
        #[serde(default)]
        context_limits: Entries<'a, Text<'a>>,
        images: Option<Images<'a>>,
    },
}

/// The fields that both kinds of file have. The `main` of a `Blocks` is empty.
pub(crate) struct Contents<'a> {
    pub is_model: bool,
    pub imports: Vec<Text<'a>>,
    pub params: Entries<'a, Text<'a>>,
    pub requires: Entries<'a, Text<'a>>,
    pub lifts: Vec<Text<'a>>,
    pub functions: Entries<'a, Text<'a>>,
    pub blocks: Entries<'a, Block<'a>>,
    pub entries: Entries<'a, Entry<'a>>,
    pub config_keys: Option<ConfigKeys<'a>>,
    pub context_limits: Entries<'a, Text<'a>>,
    pub images: Option<Images<'a>>,
    pub main: Entries<'a, Step<'a>>,
}

impl<'a> File<'a> {
    pub fn contents(mut self) -> Contents<'a> {
        let (is_model, main) = match &mut self {
            File::Model { main, .. } => (true, std::mem::take(main)),
            File::Blocks { .. } => (false, Entries::default()),
        };
        let (File::Model {
            imports,
            params,
            requires,
            lifts,
            functions,
            blocks,
            entries,
            config_keys,
            context_limits,
            images,
            ..
        }
        | File::Blocks {
            imports,
            params,
            requires,
            lifts,
            functions,
            blocks,
            entries,
            config_keys,
            context_limits,
            images,
            ..
        }) = self;
        Contents {
            is_model,
            imports,
            params,
            requires,
            lifts,
            functions,
            blocks,
            entries,
            config_keys,
            context_limits,
            images,
            main,
        }
    }
}

/// A file's statement about the keys of the config.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'a"))]
pub(crate) struct ConfigKeys<'a> {
    #[serde(default)]
    pub honours: Vec<Text<'a>>,
    #[serde(default)]
    pub ignores: Vec<Text<'a>>,
    /// Keys that can change the arithmetic, each with the condition under which it does not.
    #[serde(default)]
    pub neutral: Entries<'a, Text<'a>>,
}

/// The expressions of `ImageSettings`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'a"))]
pub(crate) struct Images<'a> {
    pub token: Text<'a>,
    pub min_pixels: Text<'a>,
    pub max_pixels: Text<'a>,
    pub max_aspect_ratio: Text<'a>,
}

impl<'a> Images<'a> {
    pub fn expressions(&self) -> [Text<'a>; 4] {
        [self.token, self.min_pixels, self.max_pixels, self.max_aspect_ratio]
    }
}

/// A graph beside `main`, which is built only on request.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'a"))]
pub(crate) struct Entry<'a> {
    /// Without one, an entry that is named as a role's key has that role.
    pub role: Option<Role>,
    /// Whether the config has such a graph at all.
    pub when: Option<Text<'a>>,
    /// Conditions on the config, each with the reason to give if the entry is left out for failing it.
    #[serde(default)]
    pub requires: Entries<'a, Text<'a>>,
    pub nodes: Entries<'a, Step<'a>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'a"))]
pub(crate) struct Block<'a> {
    /// Each input's shape, or `any`.
    pub inputs: Entries<'a, Text<'a>>,
    pub nodes: Entries<'a, Step<'a>>,
}

/// Defines `Step`. It is given each sequence op's required fields, and after the semicolon its optional ones.
macro_rules! define_step { ($($op:ident($($field:ident),*; $($optional:ident),*),)*) => {

/// One entry of `nodes` or `main`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "'de: 'a"))]
pub(crate) enum Step<'a> {
    Let(Text<'a>),
    Input {
        name: Text<'a>,
        shape: Text<'a>,
        #[serde(default)]
        integer: bool,
    },
    Export {
        name: Text<'a>,
        x: Text<'a>,
    },
    Weight {
        at: Text<'a>,
        shape: Text<'a>,
        #[serde(default)]
        integer: bool,
        dummy: Option<(f32, f32)>,
    },
    Linear {
        x: Text<'a>,
        at: Text<'a>,
        out: Text<'a>,
        bias: Option<Text<'a>>,
    },
    GroupedLinear {
        x: Text<'a>,
        at: Text<'a>,
        out: Text<'a>,
        stored_rows: Option<Text<'a>>,
        first_row: Option<Text<'a>>,
        #[serde(default)]
        transposed: bool,
    },
    Experts {
        x: Text<'a>,
        at: Text<'a>,
        out: Text<'a>,
        experts: Text<'a>,
        route: Text<'a>,
    },
    Gather {
        index: Text<'a>,
        at: Text<'a>,
        table: Text<'a>,
        #[serde(default)]
        streamed: bool,
    },
    Split {
        x: Text<'a>,
        into: Vec<Text<'a>>,
    },
    TopK {
        x: Text<'a>,
        k: Text<'a>,
    },
    Past {
        x: Text<'a>,
        taps: Text<'a>,
        stride: Option<Text<'a>>,
        fill: Option<Text<'a>>,
    },
    Call {
        block: Text<'a>,
        at: Option<Text<'a>>,
        args: Vec<Text<'a>>,
        /// Params that have another value within this call.
        #[serde(default, rename = "with")]
        params: Entries<'a, Text<'a>>,
    },
    Repeat {
        block: Text<'a>,
        times: Text<'a>,
        at: Text<'a>,
        carry: Text<'a>,
    },
    If {
        condition: Text<'a>,
        then: Box<Step<'a>>,
        otherwise: Box<Step<'a>>,
    },
    Match {
        on: Text<'a>,
        cases: Entries<'a, Step<'a>>,
    },
    $($op { $($field: Text<'a>,)* $($optional: Option<Text<'a>>,)* },)*
}

impl<'a> Step<'a> {
    /// The fields that hold expressions, without those of the steps within this one.
    pub fn expressions(&self) -> Vec<Text<'a>> {
        let with = |fields: &[Text<'a>], optional: &[Option<Text<'a>>]| {
            fields.iter().chain(optional.iter().flatten()).copied().collect()
        };
        match *self {
            Step::Let(x) | Step::Export { x, .. } => vec![x],
            Step::Input { shape, .. } | Step::Weight { shape, .. } => vec![shape],
            Step::Linear { x, out, bias, .. } => with(&[x, out], &[bias]),
            Step::GroupedLinear { x, out, stored_rows, first_row, .. } => with(&[x, out], &[stored_rows, first_row]),
            Step::Experts { x, out, experts, route, .. } => vec![x, out, experts, route],
            Step::Gather { index, table, .. } => vec![index, table],
            Step::Split { x, ref into } => with(into, &[Some(x)]),
            Step::TopK { x, k } => vec![x, k],
            Step::Past { x, taps, stride, fill } => with(&[x, taps], &[stride, fill]),
            $(Step::$op { $($field,)* $($optional,)* } => with(&[$($field),*], &[$($optional),*]),)*
            Step::Call { ref args, ref params, .. } => {
                args.iter().copied().chain(params.0.iter().map(|set| set.1)).collect()
            }
            Step::Repeat { times, carry, .. } => vec![times, carry],
            Step::If { condition, .. } => vec![condition],
            Step::Match { on, .. } => vec![on],
        }
    }
}

}}

define_step! {
    DeltaRule(query, key, value, beta, log_decay; tiled, delta),
    Attention(query, key, value, scale; blocks, window, sinks, soft_cap, summary, block_tokens),
    SelectBlocks(query, key, block_tokens, count, score; weights),
    WholeAttention(query, key, value, scale;),
}
