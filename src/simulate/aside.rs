//! A stage of a simulation on a thread of its own. Each stage mostly waits for memory, so they
//! gain by waiting at the same time.

use std::{
    mem, panic,
    sync::mpsc::{self, SyncSender},
    thread::{self, JoinHandle},
};

const CHUNK: usize = 1024;
const CHUNKS_WAITING: usize = 4;

pub struct Aside<Stage, Item> {
    chunk: Vec<Item>,
    chunks: SyncSender<Vec<Item>>,
    thread: JoinHandle<Stage>,
}

impl<Stage: Send + 'static, Item: Send + 'static> Aside<Stage, Item> {
    pub fn new(mut stage: Stage, take: fn(&mut Stage, &Item)) -> Self {
        let (chunks, received) = mpsc::sync_channel::<Vec<Item>>(CHUNKS_WAITING);
        let thread = thread::spawn(move || {
            received.into_iter().flatten().for_each(|item| take(&mut stage, &item));
            stage
        });
        Self { chunk: Vec::new(), chunks, thread }
    }

    pub fn push(&mut self, item: Item) {
        self.chunk.push(item);
        if self.chunk.len() == CHUNK {
            // This fails only after a panic, which `finish` passes on.
            self.chunks.send(mem::replace(&mut self.chunk, Vec::with_capacity(CHUNK))).ok();
        }
    }

    /// The stage, once it has taken every item.
    pub fn finish(self) -> Stage {
        self.chunks.send(self.chunk).ok();
        drop(self.chunks);
        self.thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}
