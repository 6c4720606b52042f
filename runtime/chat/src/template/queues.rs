//! `append` and `pop`, which some GGUF files' templates call on a list in a namespace. Transformers refuses both.
//!
//! MiniJinja's lists cannot change, and its sums and slices are views that a change would show through. So a call
//! becomes an assignment of a new list, and only if nothing else in the template can hold the old one.

use minijinja::{Environment, Error, ErrorKind, Value};

/// Each call copies the list.
const MAX_ITEMS: usize = 1024;

/// The code of a tag in words, and where it starts in the rewritten source.
pub struct Tag<'a> {
    pub start: usize,
    pub words: Vec<&'a str>,
}

impl<'a> Tag<'a> {
    /// Without spaces, and without the marks that trim the text around the tag.
    fn code(&self) -> Vec<&'a str> {
        let mut code = Vec::from_iter(self.words.iter().copied().filter(|word| !word.trim().is_empty()));
        code.pop_if(|last| ["-", "+"].contains(last));
        code.split_off(usize::from(matches!(code.first(), Some(&("-" | "+")))))
    }
}

/// The result, the namespace, the list and the method of a tag that is `set a = b.c.append(..)`, or the same with `pop`.
fn call<'a>(code: &[&'a str]) -> Option<[&'a str; 4]> {
    let ["set", result, "=", space, ".", list, ".", method @ ("append" | "pop"), "(", ref inner @ .., ")"] = *code
    else {
        return None;
    };
    let nest = |depth: usize, word: &&str| (depth + usize::from(*word == "(")).checked_sub(usize::from(*word == ")"));
    inner.iter().try_fold(0, nest).map(|_| [result, space, list, method])
}

/// Whether the tag at most makes the list empty, tests it, or calls one of the two methods on it.
fn keeps_no_hold(code: &[&str], list: &str) -> bool {
    let is_test = matches!(code.first(), Some(&("if" | "elif"))) && !code.contains(&"(");
    let mut mentions = (0..code.len()).filter(|&at| code[at].trim_matches(['"', '\'']) == list);
    is_test
        || mentions.all(|at| {
            matches!(code[at + 1..], ["=", "[", "]"] | ["=", "[", "]", "," | ")", ..])
                || at == 5 && call(code).is_some()
        })
}

/// Turns `set a = b.c.pop(0)` into `set a, b.c = python_pop(b.c, 0)`.
pub fn rewrite(source: &mut String, tags: &[Tag]) {
    let codes = Vec::from_iter(tags.iter().map(Tag::code));
    for (tag, code) in tags.iter().zip(&codes).rev() {
        let Some([result, space, list, method]) = call(code) else { continue };
        if codes.iter().all(|code| keeps_no_hold(code, list)) {
            let place = |word: &str| tag.start + tag.words.concat().find(word).unwrap_or(0);
            let lines = "\n".repeat(source[place("set")..place("(")].matches('\n').count());
            let assignment = format!("set {result}, {space}.{list} = {lines}python_{method}({space}.{list}, ");
            source.replace_range(place("set")..=place("("), &assignment);
        }
    }
}

/// Each function gives the method's result and the new list.
pub fn install(environment: &mut Environment) {
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    environment.add_function("python_append", move |list: &Value, item: Value| {
        let items = Vec::from_iter(list.try_iter()?.chain([item]));
        if items.len() > MAX_ITEMS {
            return Err(failure(format!("append makes a list of over {MAX_ITEMS} items")));
        }
        Ok(Value::from(vec![Value::from(()), items.into()]))
    });
    environment.add_function("python_pop", move |list: &Value, index: Option<i64>| {
        let (mut items, index) = (Vec::from_iter(list.try_iter()?), index.unwrap_or(-1));
        let place = usize::try_from(if index < 0 { index + items.len() as i64 } else { index });
        let place = place.ok().filter(|&place| place < items.len());
        let item = items.remove(place.ok_or_else(|| failure("pop index out of range".into()))?);
        Ok::<_, Error>(Value::from(vec![item, items.into()]))
    });
}
