//! Tests of sliding logs and concurrency permits, whose state is too large for a script to return.

use super::*;
use crate::{
    algorithm::{ChargePosition, Wait},
    time::Micros,
};

const ENTRIES: u64 = 100_000;
const GAP: Micros = 10_000;
const LOG: Rate = Rate { algorithm: Algorithm::SlidingLog, limit: ENTRIES, period: ENTRIES * GAP };
const ENTRY_BYTES: usize = 14;
/// The smallest page, and the only size that earlier releases write.
const PAGE_ENTRIES: usize = 128;

fn packed(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes().into_iter().take(7)).collect()
}

/// Fills a log in both stores, and returns its key in Redis and its charges.
async fn fill_log(stores: &StorePair) -> (String, Vec<(BudgetKey, Params)>) {
    let call = spend(0, &LOG, 1);
    stores.remote.decide(&call).await.unwrap();
    let name: String = stores.server.run("RANDOMKEY");
    let times: Vec<_> = (0..ENTRIES).map(|number| Clock::MANUAL_START + number * GAP).collect();
    let charge = |&time: &Micros| {
        stores.clock.set(time);
        let charge_position = stores.memory.decide_now(&call).outcomes[0].reading.charge_position;
        (key(0), call.items[0].params().at_position(charge_position))
    };
    let charges = times.iter().map(charge).collect();

    let (mut write, mut index) = (::redis::cmd("HSET"), packed(&[ENTRIES, 0, 0]));
    write.arg(&name);
    for (number, page) in times.chunks(PAGE_ENTRIES).enumerate() {
        write.arg(number).arg(page.iter().flat_map(|&at| packed(&[at, 1])).collect::<Vec<_>>());
        index.extend(packed(&[page[page.len() - 1], page.len() as u64]));
    }
    let mut client = ::redis::Client::open(stores.server.url()).unwrap();
    write.arg("index").arg(index).exec(&mut client).unwrap();
    (name, charges)
}

#[tokio::test]
async fn a_long_log_grows_its_pages_and_answers_alike() {
    let stores = StorePair::start().await;
    let (name, mut charges) = fill_log(&stores).await;
    let rng = &mut Rng::with_seed(1);
    for round in 0..1_500 {
        stores.clock.set(stores.clock.now() + rng.u64(..4 * GAP));
        let random_step = |_| match rng.u8(..16) {
            0 => single(0, &LOG, demand(Action::Refund, rng.u64(..4))),
            1 | 2 => spend(0, &LOG, rng.u64(ENTRIES / 2..ENTRIES)),
            3 | 4 => random_correction(rng, &charges),
            5 | 6 => {
                let older = rng.usize(1..charges.len());
                random_correction(rng, &charges[..older])
            }
            _ => spend(0, &LOG, rng.u64(..3)),
        };
        let calls: Vec<_> = (0..[1, 1, 2, 9][round % 4]).map(random_step).collect();
        let verdicts = decide_alike(&stores, &calls, &format!("round {round}")).await;
        charges.extend(charges_of(&calls, &verdicts));
    }
    let fields: Vec<Vec<u8>> = stores.server.run(&format!("HVALS {name}"));
    let pages = fields.iter().filter(|field| field.len().is_multiple_of(ENTRY_BYTES));
    let longest = pages.map(|page| page.len() / ENTRY_BYTES).max().unwrap();
    assert!((4 * PAGE_ENTRIES..8 * PAGE_ENTRIES).contains(&longest), "{longest} entries");

    // Refunds of many pages at once, and then long waits.
    let refund = single(0, &LOG, demand(Action::Refund, 30)).items[0].clone();
    decide_alike(&stores, &[Arc::new(Call::of(vec![refund; 1_024]))], "refunds").await;
    for wait in [LOG.period / 2, 2 * LOG.period] {
        stores.clock.set(stores.clock.now() + wait);
        let before: u64 = stores.server.run(&format!("HLEN {name}"));
        decide_alike(&stores, &[spend(0, &LOG, 1), spend(0, &LOG, ENTRIES)], "idle").await;
        let deleted = before.saturating_sub(stores.server.run(&format!("HLEN {name}")));
        assert!((1..=32).contains(&deleted), "one script deleted {deleted} pages");
    }
}

#[tokio::test]
async fn a_call_that_would_search_a_whole_log_gets_some_retry_times_to_the_page() {
    let stores = StorePair::start().await;
    fill_log(&stores).await;
    let check = |number: u64| {
        let demand = Demand { ahead: 97 * number, ..demand(Action::ChargeAdmitted, 97) };
        item(key(0), Params::new(&LOG, demand).into())
    };
    let call = Arc::new(Call::of((0..1_024).map(check)));
    let given = readings(&stores.remote.decide(&call).await.unwrap());
    let exact = readings(&stores.memory.decide_now(&call));
    assert_eq!(given[512..], exact[512..], "the call's own retry time is the last");
    assert_ne!(given, exact, "the search is bounded");
    for (given, exact) in given.into_iter().zip(exact) {
        let Wait::For(wait) = exact.retry else { panic!("{exact:?}") };
        assert!((exact.retry..Wait::For(wait + PAGE_ENTRIES as u64 * GAP)).contains(&given.retry));
        assert_eq!(Reading { retry: exact.retry, ..given }, exact);
    }
}

#[tokio::test]
async fn permits_answer_alike_and_the_ended_ones_go() {
    let stores = StorePair::start().await;
    let rng = &mut Rng::with_seed(1);
    let rate = Rate { algorithm: Algorithm::Concurrency, limit: 5, period: MINUTE };
    for round in 0..1_500 {
        stores.clock.set(stores.clock.now() + rng.u64(..MINUTE / [1, 8, 8, 64][round % 4]));
        // There are so few ids that some are taken again while they are open, or just after they are freed.
        let random_step = |_| {
            let permit = Some(ChargePosition::Permit(rng.u64(1..12)));
            let take = Params::new(&rate, demand(Action::ChargeAdmitted, 1)).at_position(permit);
            let params = [take, take, take.as_refund(1), take.as_extra_charge(1)][rng.usize(..4)];
            Call::single(item(key(0), params.into()))
        };
        let calls: Vec<_> = (0..[1, 2, 12][round % 3]).map(random_step).collect();
        let verdicts = decide_alike(&stores, &calls, &format!("round {round}")).await;
        let name: Option<String> = stores.server.run("RANDOMKEY");
        let held = name.map_or(0, |name| stores.server.run(&format!("ZCARD {name}")));
        assert_eq!(held, verdicts[calls.len() - 1].outcomes[0].reading.used, "round {round}");
    }
}
