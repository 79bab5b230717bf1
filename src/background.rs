//! Work that no caller waits for.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{runtime::Handle, task::JoinSet, time::sleep};
use tokio_util::task::TaskTracker;

/// Tasks that a drain waits for.
#[derive(Clone, Default)]
pub struct Background(TaskTracker);

impl Background {
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        // There is no runtime while a thread ends.
        if let Ok(runtime) = Handle::try_current() {
            self.0.spawn_on(async { drop(work.await) }, &runtime);
        }
    }

    /// Runs `work` in the task that awaits it and, if that gives up, to its end in the background.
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
    /// None once it has ended.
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

/// Jobs that repeat until this is dropped.
#[derive(Default)]
pub struct Upkeep(JoinSet<()>);

impl Upkeep {
    /// Runs `job` on `owner` with a pause of `interval` before each run, whatever the last gave.
    pub fn every<T: Send + Sync + 'static, F: Future + Send>(
        &mut self,
        interval: Duration,
        owner: &Arc<T>,
        job: impl Fn(Arc<T>) -> F + Send + 'static,
    ) {
        let owner = owner.clone();
        self.0.spawn(async move {
            loop {
                sleep(interval).await;
                job(owner.clone()).await;
            }
        });
    }

    /// Runs `job` on `owner` every second, on a thread that may block.
    pub fn sweep<T: Send + Sync + 'static>(&mut self, owner: &Arc<T>, job: fn(&T)) {
        self.every(Duration::from_secs(1), owner, move |owner| async move {
            tokio::task::spawn_blocking(move || job(&owner)).await.ok();
        });
    }
}
