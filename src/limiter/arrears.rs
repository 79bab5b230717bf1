//! The `charge: always` costs that the denial cache has skipped, summed by budget until they are written.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{
    algorithm::{Mark, Terms},
    policy::BudgetKey,
    store::{Call, Store},
};

const SHARDS: usize = 32;
const BUDGETS_PER_SHARD: usize = 4096;

#[derive(Default)]
pub struct Arrears([Shard; SHARDS]);

#[derive(Default)]
struct Shard {
    /// For each budget, the call that writes what it is owed.
    debts: Mutex<HashMap<BudgetKey, Call>>,
    /// Lets a shard with nothing in it be passed without its lock.
    len: AtomicUsize,
}

impl Shard {
    fn edit<T>(&self, edit: impl FnOnce(&mut HashMap<BudgetKey, Call>) -> T) -> T {
        let mut debts = self.debts.lock();
        let outcome = edit(&mut debts);
        self.len.store(debts.len(), Relaxed);
        outcome
    }
}

impl Arrears {
    /// Notes what one of a call's checks owes to the window that bears `mark`.
    pub fn add(&self, call: &Call, index: usize, cost: u64, mark: Option<Mark>, store: &Store) {
        // An alias names its window itself.
        let mark = if call.aliases.get(index).is_some_and(Option::is_some) { None } else { mark };
        let (key, terms) =
            (call.keys[index], call.checks[index].terms.marked(mark).topping_up(cost));
        let charges_alike = |owed: &Terms| {
            (owed.mark, owed.rate, owed.ceiling) == (terms.mark, terms.rate, terms.ceiling)
        };
        let due_now = self.shard(&key).edit(|debts| {
            let is_full = debts.len() >= BUDGETS_PER_SHARD;
            match debts.get_mut(&key).map(|debt| &mut debt.checks[0].terms) {
                Some(owed) if charges_alike(owed) => {
                    *owed = owed.topping_up(owed.cost + terms.cost);
                    None
                }
                None if is_full => Some(call.part([(index, terms)])),
                _ => debts.insert(key, call.part([(index, terms)])),
            }
        });
        write(due_now, store);
    }

    /// Writes what a call's budgets are owed, ahead of it in the queue, so that its answer counts that.
    pub fn pay(&self, call: &Call, store: &Store) {
        call.keys.iter().for_each(|key| write(self.take(key), store));
    }

    pub fn take(&self, key: &BudgetKey) -> Option<Call> {
        let shard = Some(self.shard(key)).filter(|shard| shard.len.load(Relaxed) > 0)?;
        shard.edit(|debts| debts.remove(key))
    }

    pub fn take_all(&self) -> Vec<Arc<Call>> {
        let debts = self.0.iter().flat_map(|shard| shard.edit(std::mem::take).into_values());
        debts.map(Arc::new).collect()
    }

    fn shard(&self, key: &BudgetKey) -> &Shard {
        &self.0[usize::from(key.digest[4]) % SHARDS]
    }
}

fn write(debt: Option<Call>, store: &Store) {
    drop(debt.map(|debt| store.decide(&Arc::new(debt), None)));
}
