//! Holds the stores to the callers' own ledger. Nothing here has a tolerance.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    callers::Call,
    plan::{AMPLE, BILLED, OWNERS, SLOTS},
};
use crate::support::{penstock::Penstock, postgres::Postgres};

const ERRORS_SHOWN: usize = 20;

/// Each window's `used`, beside the sum of its rows, where they differ. A plain check leaves no row.
const WINDOWS_THAT_DO_NOT_ADD_UP: &str = "\
    SELECT owner, ends, sum(used), sum(cost) FROM (
        SELECT key, ends, owner, used, 0 AS cost FROM penstock.budgets WHERE label <> 0
        UNION ALL SELECT key, ends, owner, used, 0 FROM penstock.ended_windows
        UNION ALL SELECT budget, window_end, owner, 0, cost FROM penstock.charge_rows
    ) AS amounts
    WHERE owner LIKE 'OWNERS' AND owner NOT LIKE 'plain=%'
    GROUP BY key, ends, owner HAVING sum(used) <> sum(cost)";

const BILLS: &str =
    "SELECT owner, sum(used) FROM penstock.usage WHERE owner LIKE 'OWNERS' GROUP BY owner";

/// All but the rows of charges that were refunded. An adjustment has no call.
const ROWS_BY_CALL: &str = "\
    SELECT concat(owner, ' of call ', entries->1->>'value'), string_agg(state || ' ' || cost, ', ')
    FROM penstock.charge_rows WHERE owner LIKE 'OWNERS' AND (state <> 'void' OR cost <> 0) GROUP BY 1";

/// The calls of each round.
#[derive(Default)]
pub struct Ledger(BTreeMap<usize, Vec<Call>>);

impl Ledger {
    pub fn enter(&mut self, round: usize, calls: &[Call]) {
        self.0.insert(round, calls.to_vec());
    }

    pub fn total(&self) -> u64 {
        owed(self.0.values().flatten(), &BILLED).values().sum()
    }

    /// Of one round, or of all.
    pub fn errors_in(&self, postgres: &Postgres, round: Option<usize>) -> Vec<String> {
        let rounds = self.0.iter().filter(|(own, _)| round.is_none_or(|round| round == **own));
        let calls: Vec<_> = rounds.flat_map(|(_, calls)| calls).collect();
        let owners = round.map_or("%".to_owned(), |round| format!("%={round}.%"));
        let select = |sql: &str| postgres.run(&sql.replace("OWNERS", &owners));
        let select_pairs = |sql| {
            let pair = |row: &str| row.split_once('|').map(|(a, b)| (a.to_owned(), b.to_owned()));
            select(sql).lines().filter_map(pair).collect()
        };

        let bills = owed(calls.iter().copied(), &BILLED).into_iter();
        let bills = bills.map(|(owner, cost)| (owner, cost.to_string())).collect();
        let mut errors = differences("the bill of", &select_pairs(BILLS), &bills);

        // This also shows that nothing stays reserved.
        let mut rows = BTreeMap::new();
        for Call { plan, cost, .. } in &calls {
            for key in plan.keys.iter().filter(|&key| BILLED.contains(key) && *key != "plain") {
                let name = format!("{key}={} of call {}", plan.owner, plan.name);
                rows.extend(cost.map(|cost| (name, format!("settled {cost}"))));
            }
        }
        for error in differences("the rows for", &select_pairs(ROWS_BY_CALL), &rows) {
            let is_named = |call: &&&Call| error.contains(&format!("of call {}:", call.plan.name));
            errors.push(format!("{error}: {:?}", calls.iter().find(is_named)));
        }

        let windows = select(WINDOWS_THAT_DO_NOT_ADD_UP);
        errors.extend(windows.lines().map(|row| format!("owner|end|used|sum of rows: {row}")));
        let misled = calls.iter().filter(|call| !call.wrong_answers.is_empty());
        errors.extend(misled.map(|call| format!("wrong answers: {call:?}")));
        errors
    }
}

/// No write waits, every slot is free, and `tokens` in Redis is exact unless the round has lost some.
pub fn errors_in_replicas(
    replicas: &[Penstock; 2],
    round: usize,
    calls: &[Call],
    is_redis_exact: bool,
) -> Vec<String> {
    let mut errors = Vec::new();
    let waiting = replicas.each_ref().map(|replica| replica.metric("penstock_waiting_writes"));
    if waiting != [0.0; 2] {
        errors.push(format!("writes are waiting: {waiting:?}"));
    }
    let tokens = owed(calls, &["tokens"]);
    let mut expected = Vec::new();
    for owner in (0..OWNERS).map(|owner| format!("{round}.{owner}")) {
        expected.extend(["slots", "open_slots"].map(|key| (format!("{key}={owner}"), SLOTS)));
        if is_redis_exact {
            let budget = format!("tokens={owner}");
            let left = AMPLE - tokens.get(&budget).unwrap_or(&0);
            expected.push((budget, left));
        }
    }
    let reads: Vec<_> =
        expected.iter().map(|(budget, _)| format!("{budget},call=audit*0")).collect();
    // A degraded answer says that nothing is left, which is an error too.
    for ((budget, expected), left) in
        expected.iter().zip(replicas[0].check(&reads.join(" ")).remaining)
    {
        if left != *expected {
            errors.push(format!("{budget} has {left} left in Redis, and should have {expected}"));
        }
    }
    errors
}

pub fn listed(errors: &[String]) -> String {
    format!(
        "{}\n({} lines in all)",
        errors[..errors.len().min(ERRORS_SHOWN)].join("\n"),
        errors.len()
    )
}

/// By budget, for the limits with these keys. A budget that is owed nothing is left out.
fn owed<'a>(calls: impl IntoIterator<Item = &'a Call>, keys: &[&str]) -> BTreeMap<String, u64> {
    let mut owed = BTreeMap::new();
    for Call { plan, cost, .. } in calls {
        for key in plan.keys.iter().filter(|key| keys.contains(key)) {
            *owed.entry(format!("{key}={}", plan.owner)).or_default() += cost.unwrap_or(0);
        }
    }
    owed.retain(|_, cost| *cost > 0);
    owed
}

fn differences(
    what: &str,
    stored: &BTreeMap<String, String>,
    expected: &BTreeMap<String, String>,
) -> Vec<String> {
    let names: BTreeSet<_> = stored.keys().chain(expected.keys()).collect();
    let describe = |name: &String| {
        let [stored, expected] =
            [stored, expected].map(|all| all.get(name).map_or("nothing", String::as_str));
        (stored != expected)
            .then(|| format!("{what} {name}: {stored}, and the callers have {expected}"))
    };
    names.into_iter().filter_map(describe).collect()
}
