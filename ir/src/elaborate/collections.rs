//! Indexes and slices what a config holds besides numbers: lists, strings and objects.

use std::rc::Rc;

use super::value::{Kind, Value};
use super::{At, Elaborator, Outcome};

impl<'a> Elaborator<'a> {
    /// The items of a list, or the characters of a string.
    pub fn items(&mut self, value: &Value<'a>) -> Outcome<'a, Rc<[Value<'a>]>> {
        let Kind::Str(text) = value.kind else { return self.list(value) };
        self.builder.charge(text.len()).at(value.at)?;
        let character = |(start, c): (usize, char)| Kind::Str(&text[start..start + c.len_utf8()]);
        Ok(text.char_indices().map(character).map(|kind| Value { kind, at: value.at }).collect())
    }

    pub fn index(&mut self, whole: Value<'a>, index: &Value<'a>) -> Outcome<'a, Value<'a>> {
        match whole.kind {
            Kind::Absent(_) => Ok(whole),
            Kind::Object(fields) => {
                self.builder.charge(fields.len()).at(whole.at)?;
                let found = match index.kind {
                    Kind::Str(key) => fields.get(key),
                    // JSON keys are strings, and transformers pads those that stand for numbers with zeros.
                    _ => {
                        let number = self.int(index)?;
                        fields.iter().find(|field| field.0.parse() == Ok(number)).map(|field| field.1)
                    }
                };
                self.json_value(found.unwrap_or(&serde_json::Value::Null), whole.at)
            }
            _ => {
                let (items, place) = (self.items(&whole)?, self.int(index)?);
                let place = if place < 0 { place + items.len() as i64 } else { place };
                let item = usize::try_from(place).ok().and_then(|place| items.get(place)).cloned();
                item.ok_or_else(|| self.mismatch(index, &format!("an index below {}", items.len())))
            }
        }
    }

    /// `slice` of a list or a string, which gives a list.
    pub fn slice_items(&mut self, args: &[Value<'a>], at: &'a str) -> Outcome<'a, Value<'a>> {
        let (items, start, length) = (self.items(&args[0])?, self.at_least(0, &args[1])?, self.at_least(0, &args[2])?);
        match items.get(start..).and_then(|rest| rest.get(..length)) {
            Some(part) => self.list_value(part.to_vec(), at),
            None => Err(format!("{length} items from {start} on do not lie within {}", items.len())).at(at),
        }
    }
}
