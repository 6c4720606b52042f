//! Lays out the expert cache's slots. Layers may store their experts in different types, so a slot is exactly as large
//! as the experts of one size class, and each class has slots in proportion to its experts.
//!
//! The classes take turns in memory. A prefill that borrows the end of the pool then takes alike from all of them.

use std::ops::Range;

use sinter_codegen::Bank;

/// The first expert of each bank, then the second of each, and so on, as a bank's index and an expert in it.
pub fn in_turn(banks: &[Bank]) -> impl Iterator<Item = (usize, usize)> {
    let widest = banks.iter().map(|bank| bank.experts).max().unwrap_or(0);
    let all = (0..widest).flat_map(|expert| (0..banks.len()).map(move |bank| (bank, expert)));
    all.filter(|&(bank, expert)| expert < banks[bank].experts)
}

pub fn bytes_of_slots(banks: &[Bank], slots: usize) -> u64 {
    in_turn(banks).take(slots).map(|(bank, _)| banks[bank].expert_bytes as u64).sum()
}

/// No more than there are experts.
pub fn slots_within(banks: &[Bank], mut bytes: u64) -> usize {
    let take = |(bank, _): (usize, usize)| bytes.checked_sub(banks[bank].expert_bytes as u64).map(|left| bytes = left);
    in_turn(banks).map_while(take).count()
}

pub fn largest_expert_bytes(banks: &[Bank]) -> usize {
    banks.iter().map(|bank| bank.expert_bytes).max().unwrap_or(0)
}

/// A class goes by the index of its first bank.
pub fn class_of(banks: &[Bank], bank: usize) -> usize {
    banks.iter().position(|other| other.expert_bytes == banks[bank].expert_bytes).unwrap_or(bank)
}

pub struct SlotLayout {
    /// By slot: its bytes in the pool, which rise within a class.
    pub places: Vec<Range<usize>>,
    /// By slot: the expert that it starts with.
    pub first_owners: Vec<u32>,
    /// By class: its slots.
    pub classes: Vec<Range<usize>>,
}

impl SlotLayout {
    pub fn new(banks: &[Bank], slots: usize) -> SlotLayout {
        let class_of_bank = Vec::from_iter((0..banks.len()).map(|bank| class_of(banks, bank)));
        let (mut by_class, mut end) = (vec![Vec::new(); banks.len()], 0);
        for (bank, expert) in in_turn(banks).take(slots) {
            let Bank { expert_bytes, first_expert, .. } = banks[bank];
            by_class[class_of_bank[bank]].push((end..end + expert_bytes, (first_expert + expert) as u32));
            end += expert_bytes;
        }
        let ends = by_class.iter().scan(0, |end, class| Some(std::mem::replace(end, *end + class.len())..*end));
        let classes = ends.collect();
        let (places, first_owners) = by_class.into_iter().flatten().unzip();
        SlotLayout { places, first_owners, classes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_waste_nothing_and_every_class_has_its_share_of_each_part_of_the_pool() {
        let bank = |(at, expert_bytes)| Bank {
            experts: 8,
            expert_bytes,
            matrices: vec![],
            first_expert: 8 * at,
            chosen: 1,
            decode_rows: 8,
        };
        let banks = Vec::from_iter([256, 768, 256].into_iter().enumerate().map(bank));
        assert_eq!(
            (bytes_of_slots(&banks, 12), slots_within(&banks, 5119), slots_within(&banks, 1 << 30)),
            (5120, 11, 24)
        );
        let SlotLayout { places, first_owners, classes } = SlotLayout::new(&banks, 12);
        assert_eq!((classes, &first_owners[7..]), (vec![0..8, 8..12, 12..12], &[19, 8, 9, 10, 11][..]));
        let in_first_half = |slots: &[Range<usize>]| slots.iter().filter(|place| place.end <= 2560).count();
        assert_eq!([in_first_half(&places[..8]), in_first_half(&places[8..])], [4, 2]);
    }
}
