//! Finds the name that a misspelt one was meant to be.

/// The closest of `known`, with its distance in edits. Case does not count.
pub(crate) fn nearest<'k>(name: &str, known: impl IntoIterator<Item = &'k str>) -> Option<(usize, &'k str)> {
    let name = name.to_lowercase();
    known.into_iter().map(|other| (strsim::osa_distance(&name, &other.to_lowercase()), other)).min()
}

/// Words to end an error with, if one of `known` is near enough to `name` to be what was meant.
pub(crate) fn hint<'k>(name: &str, known: impl IntoIterator<Item = &'k str>) -> String {
    let near = nearest(name, known).filter(|&(edits, other)| 3 * edits <= name.len().max(other.len()));
    near.map(|(_, other)| format!("; the nearest is `{other}`")).unwrap_or_default()
}

/// The key that `key` misspells, if any. Real keys such as `min_pixels` and `max_pixels` lie only two edits apart, so
/// two edits count as a slip only in a long key.
pub(crate) fn intended_key<'k>(key: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let similar = known.into_iter().filter(|other| other.len().abs_diff(key.len()) <= 2);
    let (edits, other) = nearest(key, similar)?;
    let is_slip = match edits {
        0 | 1 => key.len() >= 4,
        2 => key.len() >= 12 && key.chars().next() == other.chars().next(),
        _ => false,
    };
    is_slip.then_some(other)
}
