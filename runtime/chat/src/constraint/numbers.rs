//! The regular expression of the numbers that a schema allows. Bounds are compared digit by digit, so they are exact.

use llguidance::derivre::RegexAst::{self, And, Concat, EmptyString, NoMatch, Or};
use serde_json::Value;

use super::grammar::{Grammar, literal, regex};
use super::schema::{Branch, Document};

const INTEGER: &str = "-?(0|[1-9][0-9]*)";
const DECIMAL: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?";
pub const NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?";
/// Those whose exponent is within a double's. JSON readers refuse the others.
const FINITE: &str =
    r"-?((0|[1-9][0-9]*)(\.[0-9]+)?([eE](\+?0*[0-9]{1,2}|-[0-9]+))?|[0-9](\.[0-9]+)?[eE]\+?([12][0-9]{2}|30[0-7]))";
/// llguidance keeps a remainder in 32 bits.
const MAX_DIVISOR_DIGITS: usize = 8;

/// Moves a float to its neighbour.
type Nudge = fn(f64) -> f64;

/// A number's digits before and after the point, the latter without zeros at their end.
struct Decimal {
    is_negative: bool,
    whole: String,
    fraction: String,
}

impl Decimal {
    /// Rust prints a float without an exponent, in the fewest digits that give it back.
    fn of(number: impl ToString) -> Decimal {
        let text = number.to_string();
        let magnitude = text.trim_start_matches('-');
        let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        Decimal {
            is_negative: text.starts_with('-') && magnitude != "0",
            whole: whole.into(),
            fraction: fraction.into(),
        }
    }

    /// The JSON parser has rounded a number beyond 64 bits. `inward` moves it to the safe side of what was written.
    fn of_bound(bound: &Value, inward: Nudge) -> Option<Decimal> {
        Some(match bound.as_f64()? {
            rounded if is_rounded(bound) => Decimal::of(inward(inward(rounded))),
            float if bound.is_f64() => Decimal::of(float),
            _ => Decimal::of(bound),
        })
    }

    fn is_zero(&self) -> bool {
        self.whole == "0" && self.fraction.is_empty()
    }

    /// The unsigned numbers that are further from zero, or nearer to it. The caller rules out zeros in front.
    fn beyond(&self, further: bool, inclusive: bool) -> RegexAst {
        let other_digits = |digit: char| match further {
            true if digit < '9' => regex(&format!("[{}-9]", (digit as u8 + 1) as char)),
            false if digit > '0' => regex(&format!("[0-{}]", (digit as u8 - 1) as char)),
            _ => NoMatch,
        };
        let digits = |min: usize, max: usize| RegexAst::Repeat(Box::new(regex("[0-9]")), min as u32, max as u32);
        let any_fraction = || regex(r"(\.[0-9]+)?");
        let mut rest = match (further, inclusive) {
            (true, true) => regex("[0-9]*"),
            (true, false) => regex("0*[1-9][0-9]*"),
            (false, true) => regex("0*"),
            (false, false) => NoMatch,
        };
        for digit in self.fraction.chars().rev() {
            let differs = Concat(vec![other_digits(digit), regex("[0-9]*")]);
            let ends_early = if further { NoMatch } else { EmptyString };
            rest = Or(vec![Concat(vec![RegexAst::Byte(digit as u8), rest]), differs, ends_early]);
        }
        let whole_alone_fits = if self.fraction.is_empty() { inclusive } else { !further };
        rest = Or(vec![Concat(vec![literal("."), rest]), if whole_alone_fits { EmptyString } else { NoMatch }]);
        for (after, digit) in self.whole.chars().rev().enumerate() {
            let differs = Concat(vec![other_digits(digit), digits(after, after), any_fraction()]);
            rest = Or(vec![Concat(vec![RegexAst::Byte(digit as u8), rest]), differs]);
        }
        let other_lengths = match self.whole.len() {
            length if further => digits(length + 1, u32::MAX as usize),
            1 => NoMatch,
            length => digits(1, length - 1),
        };
        Or(vec![rest, Concat(vec![other_lengths, any_fraction()])])
    }

    /// The numbers on the allowed side of this bound.
    fn bounding(&self, is_minimum: bool, inclusive: bool) -> RegexAst {
        let (negative, positive) = (|digits| Concat(vec![literal("-"), digits]), || regex(r"[0-9.]+"));
        match (is_minimum, self.is_negative) {
            (true, false) => self.beyond(true, inclusive),
            (true, true) => Or(vec![positive(), negative(self.beyond(false, inclusive))]),
            (false, false) if inclusive || !self.is_zero() => {
                Or(vec![negative(positive()), self.beyond(false, inclusive)])
            }
            (false, _) => negative(self.beyond(true, inclusive)),
        }
    }
}

fn is_rounded(number: &Value) -> bool {
    number.is_f64() && number.as_f64().is_some_and(|float| float.abs() >= -(i64::MIN as f64))
}

/// `None` if the branch allows no number.
pub fn numbers(branch: &Branch, document: &Document, grammar: &mut Grammar) -> Result<Option<RegexAst>, String> {
    if !branch.allows("integer") {
        return Ok(None);
    }
    let mut conditions = Vec::new();
    for schema in &branch.schemas {
        let sides: [(_, _, Nudge); 2] =
            [("minimum", "exclusiveMinimum", f64::next_up), ("maximum", "exclusiveMaximum", f64::next_down)];
        for (plain, exclusive, inward) in sides {
            // In the oldest drafts, the exclusive keyword is a flag on the plain one.
            for (bound, inclusive) in [(&schema[plain], schema[exclusive] != true), (&schema[exclusive], false)] {
                let bound = Decimal::of_bound(bound, inward);
                conditions.extend(bound.map(|bound| bound.bounding(plain == "minimum", inclusive)));
            }
        }
    }
    for divisor in branch.all("multipleOf").filter_map(Value::as_f64) {
        let Decimal { whole, fraction, .. } = Decimal::of(divisor);
        let fits = |digits: &u32| {
            fraction.len() <= MAX_DIVISOR_DIGITS && (1..10_u32.pow(MAX_DIVISOR_DIGITS as u32)).contains(digits)
        };
        match (whole + &fraction).parse().ok().filter(fits) {
            Some(digits) => {
                conditions.push(Concat(vec![regex("-?"), RegexAst::MultipleOf(digits, fraction.len() as u32)]))
            }
            None => {
                document.refuse(|| format!("`multipleOf` must be above 0, in at most {MAX_DIVISOR_DIGITS} digits"))?
            }
        }
    }
    let is_integer = !branch.allows("number");
    let base = match branch.constant {
        Some(constant) if is_rounded(constant) => return Err("a constant number must fit in 64 bits".into()),
        Some(constant) => {
            let text = constant.as_f64().filter(|_| constant.is_f64()).map_or(constant.to_string(), |x| x.to_string());
            if is_integer && text.contains('.') {
                return Ok(None);
            }
            let as_float = (constant.is_f64() && !is_integer && !text.contains('.')).then(|| format!("{text}.0"));
            Or([text].iter().chain(&as_float).map(|text| literal(text)).collect())
        }
        None if is_integer => regex(INTEGER),
        None => regex(if conditions.is_empty() { FINITE } else { DECIMAL }),
    };
    if conditions.is_empty() {
        return Ok(Some(base));
    }
    conditions.push(base);
    let all = And(conditions);
    Ok(grammar.can_match(&all)?.then_some(all))
}
