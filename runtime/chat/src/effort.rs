//! The levels of reasoning that a request may ask for.

use crate::error::{RequestError, quoted};

/// How hard to think, in rising order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Effort {
    Off,
    Minimal,
    Low,
    Medium,
    High,
    ExtraHigh,
    Max,
}

impl Effort {
    pub const LEVELS: [(Effort, &str); 6] = [
        (Effort::Minimal, "minimal"),
        (Effort::Low, "low"),
        (Effort::Medium, "medium"),
        (Effort::High, "high"),
        (Effort::ExtraHigh, "xhigh"),
        (Effort::Max, "max"),
    ];

    pub fn named(word: &str, parameter: &str) -> Result<Effort, RequestError> {
        match Effort::LEVELS.iter().find(|(_, name)| *name == word) {
            Some(&(effort, _)) => Ok(effort),
            None if matches!(word, "none" | "off") => Ok(Effort::Off),
            None => {
                let expected = "none, off, minimal, low, medium, high, xhigh or max";
                Err(RequestError::parameter(parameter, format!("is {}; expected {expected}", quoted(word))))
            }
        }
    }
}
