//! Runs one stage of a simulation on its own thread. Each stage mostly waits for memory, so running them in
//! parallel overlaps those waits.

use std::{
    mem, panic,
    sync::mpsc::{self, SyncSender},
    thread::{self, JoinHandle},
};

const CHUNK: usize = 1024;
const CHUNK_BYTES: usize = 1 << 20;
const CHUNKS_WAITING: usize = 4;

/// Feeds items, a chunk at a time, to a thread that owns `State`.
pub struct Stage<State, Item> {
    chunk: Vec<Item>,
    chunk_bytes: usize,
    chunks: SyncSender<Vec<Item>>,
    thread: JoinHandle<State>,
}

impl<State: Send + 'static, Item: Send + 'static> Stage<State, Item> {
    pub fn new(mut state: State, process: fn(&mut State, &Item)) -> Self {
        let (chunks, received) = mpsc::sync_channel::<Vec<Item>>(CHUNKS_WAITING);
        let thread = thread::spawn(move || {
            received.into_iter().flatten().for_each(|item| process(&mut state, &item));
            state
        });
        Self { chunk: Vec::new(), chunk_bytes: 0, chunks, thread }
    }

    pub fn push(&mut self, item: Item) {
        self.push_sized(item, 0);
    }

    /// Pushes an item that owns `bytes` of memory. The size bounds how many large items are queued at once.
    pub fn push_sized(&mut self, item: Item, bytes: usize) {
        self.chunk.push(item);
        self.chunk_bytes += bytes;
        if self.chunk.len() == CHUNK || self.chunk_bytes >= CHUNK_BYTES {
            self.chunk_bytes = 0;
            // This fails only after a panic, which `finish` passes on.
            self.chunks.send(mem::replace(&mut self.chunk, Vec::with_capacity(CHUNK))).ok();
        }
    }

    /// Waits until every item has been processed, and returns the state.
    pub fn finish(self) -> State {
        self.chunks.send(self.chunk).ok();
        drop(self.chunks);
        self.thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}
