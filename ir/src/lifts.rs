//! Lets a file withdraw a condition of the files that it imports.

use crate::source::{Fault, Text};
use crate::spelling::hint;

/// Refuses any of `lifts` with which none of `messages` starts.
pub(crate) fn check_lifts<'a>(lifts: &[Text<'a>], messages: &[&str]) -> Result<(), Fault<'a>> {
    match lifts.iter().find(|&&lift| !messages.iter().any(|message| is_lifted(message, &[lift]))) {
        Some(&Text(lift)) => {
            let hint = hint(lift, messages.iter().map(|message| message.get(..lift.len()).unwrap_or(message)));
            Err(Fault::new(lift, format!("no imported condition has a message that starts with this{hint}")))
        }
        None => Ok(()),
    }
}

pub(crate) fn is_lifted(message: &str, lifts: &[Text]) -> bool {
    lifts.iter().any(|lift| !lift.0.is_empty() && message.starts_with(lift.0))
}
