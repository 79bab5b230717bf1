//! Seeded histories over several plans and windows, held to a model that knows only the final costs.

use fastrand::Rng;

use super::{Balances, Change, Draws, NEVER};
use crate::time::Micros;

const WINDOW: Micros = 20;
const WINDOWS: usize = 3;

#[derive(Clone, Copy)]
struct Call {
    at: Micros,
    limit: u64,
    estimate: u64,
    cost: u64,
}

impl Call {
    fn window(&self) -> usize {
        (self.at / WINDOW) as usize
    }
}

/// Spends each call's final cost at the time of its check. Returns what is left of each grant.
fn left_by_model(calls: &[Call], grants: &[(u64, Micros)]) -> Vec<u64> {
    let (mut left, mut own) = (Vec::from_iter(grants.iter().map(|grant| grant.0)), [0; WINDOWS]);
    for call in calls {
        let from_limit = call.cost.min(call.limit.saturating_sub(own[call.window()]));
        own[call.window()] += from_limit;
        let mut rest = call.cost - from_limit;
        for (left, _) in left.iter_mut().zip(grants).filter(|(_, grant)| call.at < grant.1) {
            let taken = rest.min(*left);
            (*left, rest) = (*left - taken, rest - taken);
        }
    }
    left
}

#[derive(Default)]
struct Budget {
    balances: Balances,
    draws: [Draws; WINDOWS],
    used: [u64; WINDOWS],
}

impl Budget {
    fn charge(&mut self, call: Call, from: u64, to: u64) {
        let before = self.used[call.window()];
        self.used[call.window()] = before + to - from;
        let change = Change { before, after: before + to - from, at: call.at, limit: call.limit };
        let (draws, later) = self.draws[call.window()..].split_first_mut().unwrap();
        self.balances.follow(draws, change, &mut Vec::from_iter(later));
        for draws in &mut self.draws {
            *draws = Draws::read(&Vec::from_iter(draws.stored())).unwrap();
        }
    }

    fn left_of(&self, grant: u64) -> u64 {
        self.balances.all.iter().filter(|own| own.grant == grant).map(|own| own.unspent).sum()
    }
}

#[test]
fn estimates_and_the_order_of_settles_change_nothing_across_plans_windows_and_expiries() {
    for seed in 0..3_000 {
        let (rng, mut budget) = (&mut Rng::with_seed(seed), Budget::default());
        // In the order of spending. The credit can run out.
        let grants = [
            (rng.u64(1..150), rng.u64(1..30)),
            (rng.u64(1..150), rng.u64(30..60)),
            (rng.u64(1..400), NEVER),
        ];
        for (amount, expires) in grants {
            budget.balances.give(amount, expires);
        }
        let (mut calls, mut open, mut limit) = (Vec::new(), Vec::new(), 0);
        for at in 0..WINDOW * WINDOWS as u64 {
            if rng.u8(..6) == 0 {
                limit = [0, 100, 200][rng.usize(..3)];
            }
            if rng.u8(..3) == 0 {
                let call = Call { at, limit, estimate: rng.u64(1..80), cost: rng.u64(..60) };
                budget.charge(call, 0, call.estimate);
                calls.push(call);
                open.push(call);
            }
            let is_last = at + 1 == WINDOW * WINDOWS as u64;
            while !open.is_empty() && (is_last || rng.u8(..5) == 0) {
                let call = open.swap_remove(rng.usize(..open.len()));
                budget.charge(call, call.estimate, call.cost);
            }
        }
        let left = Vec::from_iter((1..=3).map(|grant| budget.left_of(grant)));
        assert_eq!(left, left_by_model(&calls, &grants), "seed {seed}");
    }
}

#[test]
fn calls_under_two_plans_in_turn_keep_the_draws_bounded() {
    let mut budget = Budget::default();
    budget.balances.give(1_000_000, NEVER);
    for number in 0..2_000 {
        let call = Call { at: 0, limit: 100 * (number % 2), estimate: 1, cost: 1 };
        budget.charge(call, 0, 1);
    }
    assert_eq!(budget.left_of(1), 1_000_000 - 1_900);
    assert!(budget.draws[0].stored().count() < 500);
}
