//! Notices when files change, however they are replaced: in place, by rename or behind a symlink.
//!
//! It polls, since a file gets no event when a symlink above it is swapped, or on a network mount.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    task::spawn_blocking,
    time::timeout,
};

/// The polling interval. A change is loaded once it has been stable this long, to skip half-written files.
const INTERVAL: Duration = Duration::from_millis(400);

type Lister = Arc<dyn Fn() -> Vec<PathBuf> + Send + Sync>;
/// Each file, with its version if it exists.
type Fingerprint = Vec<(PathBuf, Option<FileVersion>)>;

#[derive(Clone, PartialEq)]
struct FileVersion {
    inode: u64,
    size: u64,
    changed_seconds: i64,
    changed_nanos: i64,
}

pub struct FileWatcher {
    list: Lister,
    loaded: Fingerprint,
    hangups: Signal,
}

impl FileWatcher {
    /// Call this before the files are first read, so that no change is missed.
    pub fn new(list: impl Fn() -> Vec<PathBuf> + Send + Sync + 'static) -> Result<Self> {
        let list: Lister = Arc::new(list);
        Ok(Self { loaded: fingerprint(&list), hangups: signal(SignalKind::hangup())?, list })
    }

    /// Waits for the files to change or for SIGHUP, and returns the result of `load`.
    pub async fn next<T: Send + 'static>(
        &mut self,
        load: impl Fn() -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let mut before = self.loaded.clone();
        loop {
            let hung_up = timeout(INTERVAL, self.hangups.recv()).await.is_ok();
            let seen = self.current_fingerprint().await?;
            if hung_up || (seen != self.loaded && seen == before) {
                let loaded = spawn_blocking(load.clone()).await?;
                if self.current_fingerprint().await? == seen {
                    self.loaded = seen;
                    return loaded;
                }
            }
            before = seen;
        }
    }

    async fn current_fingerprint(&self) -> Result<Fingerprint> {
        let list = self.list.clone();
        Ok(spawn_blocking(move || fingerprint(&list)).await?)
    }
}

fn fingerprint(list: &Lister) -> Fingerprint {
    let of = |path: PathBuf| {
        let file = fs::metadata(&path).ok();
        (
            path,
            file.map(|file| FileVersion {
                inode: file.ino(),
                size: file.size(),
                changed_seconds: file.ctime(),
                changed_nanos: file.ctime_nsec(),
            }),
        )
    };
    list().into_iter().map(of).collect()
}
