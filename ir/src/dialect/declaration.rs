//! Reads what a checkpoint's config declares about its modules, by the rules of a dialect.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::condition::{Facts, holds};
use crate::expr::Expr;
use crate::source::{Entries, Fault, Text};

#[derive(Deserialize)]
#[serde(rename = "Declaration", deny_unknown_fields)]
pub(super) struct DeclarationSyntax<'a> {
    #[serde(borrow)]
    lists: Vec<ListSyntax<'a>>,
    recipes: Vec<RecipeSyntax<'a>>,
    #[serde(default)]
    refuses: Entries<'a, Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename = "List", deny_unknown_fields)]
struct ListSyntax<'a> {
    #[serde(borrow)]
    each: Option<Text<'a>>,
    modules: Text<'a>,
    by: Matching,
    recipe: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(rename = "Recipe", deny_unknown_fields)]
struct RecipeSyntax<'a> {
    #[serde(borrow)]
    when: Text<'a>,
    schemes: Vec<String>,
    codec: Option<String>,
    bits: Option<Text<'a>>,
    group: Option<Text<'a>>,
    ordered: Option<Text<'a>>,
}

/// How the entries of a list name modules.
#[derive(Clone, Debug, Deserialize)]
pub enum Matching {
    Name,
    /// A name or a glob, which also covers everything below it.
    Subtree,
    /// The entries with this prefix, as regular expressions.
    Regex(String),
    /// An entry that is this word covers every module.
    Word(String),
}

/// How a module is declared to be stored.
#[derive(Clone, Debug, PartialEq)]
pub enum Recipe {
    Stored {
        schemes: Vec<String>,
        codec: Option<String>,
        bits: Option<u64>,
        group: Option<u64>,
        /// The columns are in activation order.
        is_ordered: bool,
    },
    /// The declaration is not supported, for this reason.
    Refused(String),
    /// No rule matches the declaration, so the tensors alone decide the scheme.
    Unknown,
}

#[derive(Clone, Debug)]
pub struct ModuleList {
    pub by: Matching,
    pub entries: Vec<(String, Arc<Recipe>)>,
}

impl<'a> DeclarationSyntax<'a> {
    /// The first list that covers a module decides.
    pub fn read(&self, facts: Facts) -> Result<Vec<ModuleList>, Fault<'a>> {
        let facts = Facts { tensors: &[], ..facts };
        // Lists repeat a few recipes thousands of times.
        let mut known: HashMap<Value, Arc<Recipe>> = HashMap::new();
        self.recipe(facts, &Value::Null)?;
        let mut lists = Vec::new();
        for ListSyntax { each, modules, by, recipe } in &self.lists {
            let (modules, recipe) = (Expr::parse(modules.0)?, recipe.map(|text| Expr::parse(text.0)).transpose()?);
            let items: Vec<(String, Value)> = match each {
                None => vec![Default::default()],
                Some(each) => match facts.evaluate(&Expr::parse(each.0)?, &[])? {
                    Value::Object(items) => items.into_iter().collect(),
                    _ => Vec::new(),
                },
            };
            let mut entries = Vec::new();
            for (key, item) in items {
                let locals = [("key", &key.into()), ("item", &item)];
                let written = recipe.as_ref().map_or(Ok(Value::Null), |recipe| facts.evaluate(recipe, &locals))?;
                let recipe = match known.get(&written) {
                    Some(recipe) => recipe.clone(),
                    None => {
                        let recipe = Arc::new(self.recipe(facts, &written)?);
                        known.entry(written).or_insert(recipe).clone()
                    }
                };
                let names = match facts.evaluate(&modules, &locals)? {
                    Value::Array(names) => names,
                    name => vec![name],
                };
                entries.extend(names.iter().filter_map(Value::as_str).map(|name| (name.to_owned(), recipe.clone())));
            }
            lists.push(ModuleList { by: by.clone(), entries });
        }
        Ok(lists)
    }

    fn recipe(&self, facts: Facts, written: &Value) -> Result<Recipe, Fault<'a>> {
        let value = |Text(text): Text<'a>| facts.evaluate(&Expr::parse(text)?, &[("recipe", written)]);
        let number = |text: Option<Text<'a>>| Ok::<_, Fault>(text.map(value).transpose()?.and_then(|n| n.as_u64()));
        let mut found = Recipe::Unknown;
        for RecipeSyntax { when, schemes, codec, bits, group, ordered } in self.recipes.iter().rev() {
            let (bits, group) = (number(*bits)?, number(*group)?);
            let is_ordered = ordered.map(value).transpose()?.is_some_and(|ordered| holds(&ordered));
            if holds(&value(*when)?) {
                found = Recipe::Stored { schemes: schemes.clone(), codec: codec.clone(), bits, group, is_ordered };
            }
        }
        for &(complaint, condition) in &self.refuses.0 {
            if holds(&value(condition)?) {
                found = Recipe::Refused(complaint.to_owned());
            }
        }
        Ok(found)
    }
}
