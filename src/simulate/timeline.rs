//! Cost offered and admitted over time, in a fixed number of bins that widen as time goes on.

use crate::time::{MILLISECOND, Micros};

const MAX_BINS: usize = 120;

/// From a millisecond through 1 s, 1 m, 1 h and a day; after that bins double.
const WIDENINGS: [usize; 17] = [5, 2, 5, 2, 5, 2, 5, 2, 3, 2, 5, 2, 3, 2, 3, 2, 4];

pub struct Timeline {
    pub start: Option<Micros>,
    pub bin: Micros,
    widenings: usize,
    latest: Micros,
    /// What was offered, then what each contender admitted.
    pub series: Vec<Vec<u64>>,
}

impl Timeline {
    pub fn new(contenders: usize, start: Option<Micros>) -> Self {
        Self {
            start,
            bin: MILLISECOND,
            widenings: 0,
            latest: 0,
            series: vec![Vec::new(); 1 + contenders],
        }
    }

    pub fn offer(&mut self, at: Micros, cost: u64) {
        self.latest = at;
        self.add(0, at, cost);
    }

    pub fn admit(&mut self, contender: usize, at: Micros, cost: u64) {
        self.add(1 + contender, at, cost);
    }

    pub fn span(&self) -> Micros {
        self.start.map_or(0, |start| self.latest.saturating_sub(start))
    }

    fn add(&mut self, series: usize, at: Micros, cost: u64) {
        let since = at - *self.start.get_or_insert(at);
        while since / self.bin >= MAX_BINS as u64 {
            let factor = WIDENINGS.get(self.widenings).copied().unwrap_or(2);
            (self.bin, self.widenings) = (self.bin * factor as u64, self.widenings + 1);
            for bins in &mut self.series {
                *bins = bins
                    .chunks(factor)
                    .map(|some| some.iter().copied().fold(0, u64::saturating_add))
                    .collect();
            }
        }
        let (bins, index) = (&mut self.series[series], (since / self.bin) as usize);
        bins.resize(bins.len().max(index + 1), 0);
        bins[index] = bins[index].saturating_add(cost);
    }
}
