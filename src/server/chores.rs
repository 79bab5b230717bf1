//! What is done by the clock rather than for a call.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};

use crate::{
    api::Readiness,
    limiter::Limiter,
    store::{Census, News, OverrideFeed, Store},
    telemetry::Top,
};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Skipped costs must reach Redis within a second.
const ARREARS_INTERVAL: Duration = Duration::from_millis(500);

const READINESS_INTERVAL: Duration = Duration::from_millis(200);
const OVERRIDES_INTERVAL: Duration = Duration::from_millis(250);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

pub struct Chores {
    limiter: Arc<Limiter>,
    census: Option<Arc<Census>>,
    tasks: JoinSet<()>,
}

impl Chores {
    pub async fn start(limiter: Arc<Limiter>, readiness: Readiness) -> Self {
        let mut chores = Self { limiter, census: None, tasks: JoinSet::new() };
        chores.every(READINESS_INTERVAL, move |limiter| {
            let readiness = readiness.clone();
            async move { readiness.update(&limiter.shared).await }
        });
        chores.every(Top::ROTATION, |limiter| async move { limiter.shared.top.rotate() });
        chores.every(UPKEEP_INTERVAL, |limiter| async move {
            let tidy = move || {
                limiter.shared.metrics.upkeep();
                limiter.shared.sweep();
            };
            tokio::task::spawn_blocking(tidy).await.ok();
        });
        chores.every(EXPIRY_INTERVAL, |limiter| async move {
            limiter.expire_overrides().await.unwrap_or(())
        });
        if let Store::Redis(redis) = chores.limiter.store.clone() {
            let (mut feed, limiter) = (OverrideFeed::new(redis.clone()), chores.limiter.clone());
            catch_up(&mut feed, &limiter).await;
            chores.tasks.spawn(async move {
                loop {
                    sleep(OVERRIDES_INTERVAL).await;
                    catch_up(&mut feed, &limiter).await;
                }
            });
            let census = chores.census.insert(Arc::new(Census::new(redis.clone()))).clone();
            count_replicas(chores.limiter.clone(), census.clone()).await;
            chores.every(Census::INTERVAL, move |limiter| count_replicas(limiter, census.clone()));
            chores.every(
                ARREARS_INTERVAL,
                |limiter| async move { limiter.return_leases(false).await },
            );
            chores.every(ARREARS_INTERVAL, |limiter| async move { limiter.write_arrears().await });
        }
        chores
    }

    fn every<F: Future<Output = ()> + Send>(
        &mut self,
        interval: Duration,
        chore: impl Fn(Arc<Limiter>) -> F + Send + 'static,
    ) {
        let limiter = self.limiter.clone();
        self.tasks.spawn(async move {
            loop {
                sleep(interval).await;
                chore(limiter.clone()).await;
            }
        });
    }

    /// Leaves nothing owed to Redis.
    pub async fn finish(mut self) {
        self.tasks.shutdown().await;
        tokio::join!(self.limiter.write_arrears(), self.limiter.return_leases(true));
        if let Some(census) = self.census {
            census.leave().await;
        }
        self.limiter.store.flush().await;
    }
}

async fn count_replicas(limiter: Arc<Limiter>, census: Arc<Census>) {
    if let Ok(count) = census.beat().await {
        limiter.shared.replicas.store(count, Relaxed);
    }
}

/// While Redis is away, the overrides last seen stay in force.
async fn catch_up(feed: &mut OverrideFeed, limiter: &Limiter) {
    while let Ok(news @ (News::All(_) | News::Changes(_))) = feed.next().await {
        limiter.shared.overrides.follow(news);
    }
}
