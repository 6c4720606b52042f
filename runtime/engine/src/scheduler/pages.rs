//! Which pages are free. Sequences and the prefix cache share pages by count.

pub(super) struct Pages {
    holders: Vec<u32>,
    free: Vec<u32>,
}

impl Pages {
    pub fn new(pages: usize) -> Pages {
        Pages { holders: vec![0; pages], free: (0..pages as u32).rev().collect() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let page = self.free.pop()?;
        self.holders[page as usize] = 1;
        Some(page)
    }

    pub fn share(&mut self, pages: &[u32]) -> Vec<u32> {
        for &page in pages {
            self.holders[page as usize] += 1;
        }
        pages.to_vec()
    }

    pub fn release(&mut self, pages: Vec<u32>) {
        for page in pages.into_iter().rev() {
            self.holders[page as usize] -= 1;
            if self.holders[page as usize] == 0 {
                self.free.push(page);
            }
        }
    }
}
