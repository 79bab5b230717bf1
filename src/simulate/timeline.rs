//! Cost offered and admitted over time, in a fixed number of bins that widen as time goes on.

use crate::time::{MILLISECOND, Micros};

const MAX_BINS: usize = 120;

/// The factors by which bins widen: from a millisecond through 1 s, 1 m and 1 h to a day. After that
/// they double.
const WIDENINGS: [usize; 17] = [5, 2, 5, 2, 5, 2, 5, 2, 3, 2, 5, 2, 3, 2, 3, 2, 4];

pub struct Timeline {
    pub start: Option<Micros>,
    pub bin_width: Micros,
    widenings: usize,
    latest: Micros,
    /// The cost offered in each bin.
    pub offered: Vec<u64>,
    /// The cost that each policy run admits in each bin, followed by the series from `add_series`.
    pub series: Vec<Vec<u64>>,
}

impl Timeline {
    pub fn new(runs: usize, start: Option<Micros>) -> Self {
        Self {
            start,
            bin_width: MILLISECOND,
            widenings: 0,
            latest: 0,
            offered: Vec::new(),
            series: vec![Vec::new(); runs],
        }
    }

    pub fn offer(&mut self, at: Micros, cost: u64) {
        self.latest = at;
        let bin = self.bin_of(at);
        add(&mut self.offered, bin, cost);
    }

    /// Adds an empty series, and returns its index.
    pub fn add_series(&mut self) -> usize {
        self.series.push(Vec::new());
        self.series.len() - 1
    }

    pub fn add(&mut self, series: usize, at: Micros, cost: u64) {
        let bin = self.bin_of(at);
        add(&mut self.series[series], bin, cost);
    }

    pub fn span(&self) -> Micros {
        self.start.map_or(0, |start| self.latest.saturating_sub(start))
    }

    pub fn all_series(&self) -> impl Iterator<Item = &Vec<u64>> {
        self.series.iter().chain([&self.offered])
    }

    /// Returns the bin for a time, first widening the bins if the time is past the last one.
    fn bin_of(&mut self, at: Micros) -> usize {
        let since = at - *self.start.get_or_insert(at);
        while since / self.bin_width >= MAX_BINS as u64 {
            let factor = WIDENINGS.get(self.widenings).copied().unwrap_or(2);
            self.bin_width *= factor as u64;
            self.widenings += 1;
            for bins in self.series.iter_mut().chain([&mut self.offered]) {
                let sum = |merged: &[u64]| merged.iter().copied().fold(0, u64::saturating_add);
                *bins = bins.chunks(factor).map(sum).collect();
            }
        }
        (since / self.bin_width) as usize
    }
}

fn add(series: &mut Vec<u64>, bin: usize, cost: u64) {
    series.resize(series.len().max(bin + 1), 0);
    series[bin] = series[bin].saturating_add(cost);
}
