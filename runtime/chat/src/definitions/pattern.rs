//! Markup with places in it, such as the header of a call.

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "String")]
pub struct Pattern(pub Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// A newline, which is read as any whitespace or none.
    Gap,
    Name,
    /// Letters and digits that the model chooses, and the parser drops.
    Id,
    /// Read as any text on one line, and written as none.
    Any,
}

const PLACES: [(&str, Part); 4] = [("\n", Part::Gap), ("{name}", Part::Name), ("{id}", Part::Id), ("{any}", Part::Any)];

impl From<String> for Pattern {
    fn from(source: String) -> Pattern {
        let (mut parts, mut rest) = (Vec::new(), source.as_str());
        while !rest.is_empty() {
            let places =
                PLACES.iter().filter_map(|(spelling, part)| Some((rest.find(spelling)?, spelling.len(), part)));
            let next = places.min_by_key(|(at, ..)| *at);
            let (at, length) = next.map_or((rest.len(), 0), |(at, length, _)| (at, length));
            parts.extend((at > 0).then(|| Part::Text(rest[..at].into())));
            parts.extend(next.map(|(.., part)| part.clone()));
            rest = &rest[at + length..];
        }
        Pattern(parts)
    }
}

impl Pattern {
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None })
    }

    /// The text before the first place, which may be none.
    pub fn lead(&self) -> &str {
        if let Some(Part::Text(text)) = self.0.first() { text } else { "" }
    }

    pub fn names(&self) -> usize {
        self.0.iter().filter(|part| **part == Part::Name).count()
    }

    pub fn write(&self, name: &str, id: &str) -> String {
        String::from_iter(self.0.iter().map(|part| match part {
            Part::Text(text) => text.as_str(),
            Part::Gap => "\n",
            Part::Name => name,
            Part::Id => id,
            Part::Any => "",
        }))
    }
}
