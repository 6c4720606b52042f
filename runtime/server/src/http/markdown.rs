//! Parses a model's Markdown for the chat page.
//!
//! The result is not HTML, so the page never parses markup. Each top-level block is a flat list of events: an object
//! opens the element that its `tag` names, a string is text, and null closes an element. Every tag is chosen here. HTML
//! in the source stays text, an image becomes a link, and a link keeps its target only if that is a web or mail address.

use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};
use sinter_chat::{Fields, RequestError};

/// Events take many times their source's size. The page shows a longer text as it is.
const MAX_TEXT_BYTES: usize = 256 << 10;
/// Browsers lay elements out recursively, and a deep tree crashes the tab. Deeper elements leave only their text.
const MAX_DEPTH: usize = 32;
const LINK_STARTS: [&str; 3] = ["http://", "https://", "mailto:"];

pub fn parse(fields: &Fields) -> Result<Value, RequestError> {
    match fields.required_text("text")? {
        text if text.len() > MAX_TEXT_BYTES => Err(fields.error("text", format!("is over {MAX_TEXT_BYTES} bytes"))),
        text => Ok(Value::from_iter([("blocks", blocks(text))])),
    }
}

fn blocks(text: &str) -> Vec<Vec<Value>> {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS | Options::ENABLE_MATH;
    let mut writer = Writer::default();
    for (event, source) in Parser::new_ext(text, options).into_offset_iter() {
        if writer.depth == 0 {
            writer.blocks.push(Vec::new());
        }
        match event {
            Event::Start(tag) => writer.start(tag),
            Event::End(tag) => writer.end(tag),
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => writer.text(&text),
            // Formulas are not typeset, but their underscores and asterisks must not be taken for emphasis.
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => writer.text(&text[source]),
            Event::Code(code) => writer.leaf(json!({"tag": "code"}), &code),
            // Models break lines where they mean to, as in a poem.
            Event::SoftBreak | Event::HardBreak => writer.leaf(json!({"tag": "br"}), ""),
            Event::Rule => writer.leaf(json!({"tag": "hr"}), ""),
            Event::TaskListMarker(checked) => writer.leaf(json!({"tag": "input", "checked": checked}), ""),
        }
    }
    writer.blocks
}

fn link(target: &str) -> Value {
    let starts_with = |start: &&str| target.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start));
    if LINK_STARTS.iter().any(starts_with) { json!({"tag": "a", "href": target}) } else { json!({"tag": "span"}) }
}

#[derive(Default)]
struct Writer {
    blocks: Vec<Vec<Value>>,
    depth: usize,
    alignments: Vec<Alignment>,
    column: usize,
    is_in_head: bool,
}

impl Writer {
    fn push(&mut self, event: Value) {
        if let Some(block) = self.blocks.last_mut() {
            block.push(event);
        }
    }

    fn text(&mut self, text: &str) {
        match self.blocks.last_mut().and_then(|block| block.last_mut()) {
            Some(Value::String(before)) => before.push_str(text),
            _ if text.is_empty() => {}
            _ => self.push(text.into()),
        }
    }

    fn open(&mut self, element: Value) {
        self.depth += 1;
        if self.depth <= MAX_DEPTH {
            self.push(element);
        }
    }

    fn close(&mut self) {
        if self.depth <= MAX_DEPTH {
            self.push(Value::Null);
        }
        self.depth -= 1;
    }

    fn leaf(&mut self, element: Value, text: &str) {
        self.open(element);
        self.text(text);
        self.close();
    }

    fn start(&mut self, tag: Tag) {
        let plain = |name: &str| json!({"tag": name});
        let element = match tag {
            Tag::Paragraph => plain("p"),
            Tag::Heading { level, .. } => plain(&level.to_string()),
            Tag::BlockQuote(_) => plain("blockquote"),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                json!({"tag": "pre", "language": info.split_whitespace().next().unwrap_or_default()})
            }
            Tag::CodeBlock(CodeBlockKind::Indented) => json!({"tag": "pre", "language": ""}),
            Tag::HtmlBlock => json!({"tag": "pre", "language": "html"}),
            Tag::List(Some(start)) => json!({"tag": "ol", "start": start}),
            Tag::List(None) => plain("ul"),
            Tag::Item => plain("li"),
            Tag::Table(alignments) => {
                self.alignments = alignments;
                plain("table")
            }
            Tag::TableHead | Tag::TableRow => {
                (self.column, self.is_in_head) = (0, matches!(tag, Tag::TableHead));
                plain("tr")
            }
            Tag::TableCell => {
                let align = match self.alignments.get(self.column) {
                    Some(Alignment::Center) => "center",
                    Some(Alignment::Right) => "right",
                    _ => "start",
                };
                json!({"tag": if self.is_in_head { "th" } else { "td" }, "align": align})
            }
            Tag::Emphasis => plain("em"),
            Tag::Strong => plain("strong"),
            Tag::Strikethrough => plain("del"),
            Tag::Link { link_type: LinkType::Email, dest_url, .. } => link(&format!("mailto:{dest_url}")),
            Tag::Link { dest_url, .. } => link(&dest_url),
            Tag::Image { dest_url, .. } => {
                self.open(link(&dest_url));
                return self.text("[image] ");
            }
            _ => plain("span"),
        };
        self.open(element);
    }

    fn end(&mut self, tag: TagEnd) {
        self.column += usize::from(tag == TagEnd::TableCell);
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Elements as `tag(children)`, with their other fields after the tag, and a line for each block.
    fn outline(text: &str) -> String {
        let word = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let event = |event: &Value| match event {
            Value::Object(fields) => Vec::from_iter(fields.values().map(word)).join(" ") + "(",
            Value::Null => ")".into(),
            text => word(text),
        };
        Vec::from_iter(blocks(text).iter().map(|block| String::from_iter(block.iter().map(event)))).join("\n")
    }

    #[test]
    fn each_construct_gets_its_element() {
        for (text, expected) in [
            ("## A\n\n*b* **c** ~~d~~ `e`\nf\n\n---", "h2(A)\np(em(b) strong(c) del(d) code(e)br()f)\nhr()"),
            ("3. a\n   - [x] b\n\n> c", "ol 3(li(aul(li(input true()b))))\nblockquote(p(c))"),
            ("```rust ignore\nif a < b {\n", "pre rust(if a < b {\n)"),
            ("a|b\n-|-:\n1|2", "table(tr(th start(a)th right(b))tr(td start(1)td right(2)))"),
            ("$a*b*c$ costs $5 or $6", "p($a*b*c$ costs $5 or $6)"),
            ("", ""),
        ] {
            assert_eq!(outline(text), expected);
        }
    }

    #[test]
    fn markup_stays_text_and_only_web_and_mail_addresses_are_linked() {
        for (text, expected) in [
            ("<script>a()</script>", "pre html(<script>a()</script>)"),
            ("a <img src=x onerror=b()>", "p(a <img src=x onerror=b()>)"),
            ("![a](https://b.test/c.png)", "p(a https://b.test/c.png([image] a))"),
            ("[a](HTTP://b.test) <c@d.test>", "p(a HTTP://b.test(a) a mailto:c@d.test(c@d.test))"),
        ] {
            assert_eq!(outline(text), expected);
        }
        for target in
            ["javascript:a()", "JaVa&#115;cript:a()", "data:text/html,a", "//b.test", "/metrics", "#a", "éééé"]
        {
            assert_eq!(outline(&format!("[a]({target}) ![b]({target})")), "p(span(a) span([image] b))");
        }
    }

    #[test]
    fn nesting_is_bounded_and_keeps_its_text() {
        let expected = format!("{}a{}\np(b)", "blockquote(".repeat(MAX_DEPTH), ")".repeat(MAX_DEPTH));
        assert_eq!(outline(&format!("{} a\n\nb", ">".repeat(50_000))), expected);
    }
}
