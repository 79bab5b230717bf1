//! Background tasks and periodic maintenance jobs.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    task::{JoinSet, spawn_blocking},
    time::sleep,
};
use tokio_util::task::TaskTracker;

use crate::time::{self, Instant};

/// Background tasks that a graceful shutdown waits for.
#[derive(Clone, Default)]
pub struct Background(TaskTracker);

impl Background {
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        // There is no runtime if the thread is shutting down.
        if let Ok(runtime) = Handle::try_current() {
            self.0.spawn_on(async { drop(work.await) }, &runtime);
        }
    }

    /// Runs `work` in the task that awaits it. If that task drops the future, `work` finishes in the
    /// background.
    pub fn uncancellable<F>(&self, work: F) -> Uncancellable<F>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        Uncancellable { work: Some(Box::pin(work)), background: self.clone() }
    }

    pub async fn finish(&self) {
        self.0.close();
        self.0.wait().await;
    }
}

pub struct Uncancellable<F: Future<Output: Send> + Send + 'static> {
    /// `None` once the work has finished.
    work: Option<Pin<Box<F>>>,
    background: Background,
}

impl<F: Future<Output: Send> + Send + 'static> Future for Uncancellable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let Some(work) = &mut self.work else { return Poll::Pending };
        let output = ready!(work.as_mut().poll(context));
        self.work = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Uncancellable<F> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            self.background.spawn(work);
        }
    }
}

type BlockingJob = Arc<dyn Fn() + Send + Sync>;

/// Periodic jobs that run until this is dropped. Their intervals count from the same start, so that their
/// wake-ups coincide.
pub struct Maintenance {
    tasks: JoinSet<()>,
    started: Instant,
    blocking_jobs: Arc<Mutex<Vec<BlockingJob>>>,
}

impl Maintenance {
    pub fn start() -> Self {
        let blocking_jobs = Arc::<Mutex<Vec<BlockingJob>>>::default();
        let mut maintenance = Self {
            tasks: JoinSet::new(),
            started: time::now(),
            blocking_jobs: blocking_jobs.clone(),
        };
        maintenance.every(Duration::from_secs(1), &blocking_jobs, |blocking_jobs| {
            let blocking_jobs = blocking_jobs.lock().clone();
            spawn_blocking(move || blocking_jobs.iter().for_each(|job| job()))
        });
        maintenance
    }

    /// Runs `job` on `owner` at each multiple of `interval`. A run is skipped if the previous one has not
    /// finished.
    pub fn every<T: Send + Sync + 'static, F: Future + Send>(
        &mut self,
        interval: Duration,
        owner: &Arc<T>,
        job: impl Fn(Arc<T>) -> F + Send + 'static,
    ) {
        let (owner, started) = (owner.clone(), self.started);
        self.tasks.spawn(async move {
            loop {
                let into_interval = (time::now() - started).as_nanos() % interval.as_nanos();
                sleep(interval - Duration::from_nanos(into_interval as u64)).await;
                job(owner.clone()).await;
            }
        });
    }

    /// Runs `job` on `owner` every second, on a thread that may block.
    pub fn every_second<T: Send + Sync + 'static>(&mut self, owner: &Arc<T>, job: fn(&T)) {
        let owner = owner.clone();
        self.blocking_jobs.lock().push(Arc::new(move || job(&owner)));
    }
}
