//! Grammars in GBNF.

use std::time::Duration;

use proptest::prelude::*;

use super::fixtures::seeded;
use super::schemas::Checker;
use crate::OutputFormat;
use crate::constraint::deadline::within;

fn checker(source: &str) -> Result<Checker<'static>, String> {
    Checker::of_content(OutputFormat::Grammar(source.into()))
}

#[test]
fn a_grammar_takes_its_texts_and_no_others() {
    let nested = "\u{feff}# Lists.\r\nroot ::= my-list\r\nmy-list ::= \"(\" ( # any number\r\n my-list\r\n | [0-9]\r\n)* \")\"\r\n";
    for (source, good, bad) in [
        (r#"root ::= [a-z]+ "s""#, &["cats", "ss"][..], &["s", "cat"][..]),
        (r#"root ::= ("a" | "ab") "bc""#, &["abc", "abbc"], &["ab", "ac"]),
        (nested, &["()", "(1(2())3)"], &["(", "(1))", ""]),
        ("# An old line end.\rroot ::= \"a\"", &["a"], &[""]),
        (r#"root ::= root "+" root | [1]"#, &["1", "1+1+1"], &["1+"]),
        (
            r##"root ::= [^\]\x61-c-]{2,3} . "\u5b57#"? |"##,
            &["", "éd\n", "ddda字#"],
            &["d]d", "bdd", "-dd", "dd", "ddddd"],
        ),
        (r#"root ::= "a"{2} "b"{1,} """#, &["aab", "aabbb"], &["ab", "aa", "aaab"]),
    ] {
        let checker = checker(source).unwrap();
        good.iter().for_each(|text| assert!(checker.accepts(text), "{source} refuses {text:?}"));
        bad.iter().for_each(|text| assert!(!checker.accepts(text), "{source} takes {text:?}"));
    }
}

#[test]
fn a_faulty_grammar_is_told_its_line() {
    for (source, cause) in [
        ("root ::= a\n\na ::= \"x", "line 3: a string or a class is not closed"),
        ("root ::= other", "\"other\" is not defined"),
        ("a ::= \"x\"", "no rule `root`"),
        ("root ::= \"x\"\nroot ::= \"y\"", "line 2: the rule \"root\" is defined twice"),
        ("root ::= root \"x\" | []", "nothing satisfies it"),
        ("root ::= \"x\"{3,2}", "m at most n"),
        ("root ::= \"\\ud800\"", "does not give a character"),
        ("root ::= <[7]>", "tokens cannot be named"),
        (&format!("root ::= {}", "(".repeat(100_000)), "more than 64 deep"),
    ] {
        let error = checker(source).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

/// The same language as GBNF and as a regular expression.
fn expression() -> impl Strategy<Value = (String, String)> {
    let atoms = [(r#""a""#, "a"), (r#""ab""#, "ab"), (r#""""#, ""), ("[ab]", "[ab]"), ("[^a]", "[^a]")];
    let atom = prop::sample::select(atoms.map(|(gbnf, regex)| (gbnf.to_owned(), regex.to_owned())).to_vec());
    atom.prop_recursive(3, 8, 2, |inner| {
        let marks = [("", ""), ("|", ""), ("", "*"), ("|", "+"), ("", "?"), ("|", "{1,2}")];
        (inner.clone(), inner, prop::sample::select(marks.to_vec())).prop_map(|(a, b, (join, count))| {
            (format!("({} {join} {}){count}", a.0, b.0), format!("({}{join}{}){count}", a.1, b.1))
        })
    })
}

#[test]
fn a_regular_grammar_agrees_with_its_regular_expression() {
    proptest!(seeded(40), |((gbnf, regex) in expression(), texts in prop::collection::vec("[abc]{0,4}", 12))| {
        let (grammar, regex) = (checker(&format!("root ::= {gbnf}")).unwrap(), Checker::of_content(OutputFormat::Regex(regex)).unwrap());
        for text in texts {
            prop_assert_eq!(grammar.accepts(&text), regex.accepts(&text), "{}", text);
        }
    });
}

#[test]
fn a_step_that_is_over_its_limit_ends_and_harms_no_other() {
    let mut slow = checker(&format!("root ::= \"a\"{}", "*".repeat(2000))).unwrap().matcher;
    let (token, mut other) = (super::fixtures::model().tokenizer.id("a").unwrap(), slow.clone());
    let steps =
        |matcher: &mut llguidance::Matcher| matcher.consume_tokens(&[token; 3]).and_then(|()| matcher.compute_mask());
    let error = within(Duration::from_millis(1), &mut slow, steps).err().unwrap();
    assert!(error.contains("over the limit of 1ms"), "{error}");
    assert_eq!(within(Duration::from_secs(60), &mut other, |matcher| matcher.is_accepting()), Ok(true));
}
