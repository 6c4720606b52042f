//! Recent responses, which `previous_response_id` and `item_reference` name. They are kept in memory only.

use std::sync::{Arc, Mutex, PoisonError};

use lru::LruCache;

pub const MAX_BYTES: usize = 128 << 20;
/// What an entry, and each item in it, takes beside its text.
const OVERHEAD_BYTES: usize = 128;

/// The JSON text of each item.
pub type Items = Vec<Arc<str>>;

struct Entries {
    by_id: LruCache<String, Items>,
    bytes: usize,
}

/// The id of a response gives its input and its output, and that of an output item gives the item.
pub struct Store(Mutex<Entries>);

pub fn size(items: &[Arc<str>]) -> usize {
    items.iter().map(|item| OVERHEAD_BYTES + item.len()).sum::<usize>() + OVERHEAD_BYTES
}

impl Default for Store {
    fn default() -> Store {
        Store(Mutex::new(Entries { by_id: LruCache::unbounded(), bytes: 0 }))
    }
}

impl Store {
    pub fn get(&self, id: &str) -> Option<Items> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).by_id.get(id).cloned()
    }

    /// An entry that would take over half of the store is not kept.
    pub fn put(&self, id: &str, items: Items) {
        if size(&items) > MAX_BYTES / 2 {
            return;
        }
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.bytes += size(&items);
        entries.by_id.put(id.into(), items);
        while entries.bytes > MAX_BYTES
            && let Some((_, oldest)) = entries.by_id.pop_lru()
        {
            entries.bytes -= size(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entries_leave_when_the_store_is_full() {
        let (store, megabyte) = (Store::default(), Arc::<str>::from("x".repeat(1 << 20)));
        let third = vec![megabyte.clone(); (MAX_BYTES >> 20) / 3];
        ["a", "b", "c"].iter().for_each(|id| store.put(id, third.clone()));
        store.get("a").unwrap();
        store.put("d", third);
        store.put("huge", vec![megabyte; (MAX_BYTES >> 20) / 2]);
        assert_eq!(["a", "b", "c", "d", "huge"].map(|id| store.get(id).is_some()), [true, false, true, true, false]);
    }
}
