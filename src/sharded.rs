//! A map that is split into shards, each with its own lock. A lookup in an empty shard costs one atomic load.

use std::{
    hash::Hash,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;

pub const SHARDS: usize = 32;

pub type Map<K, V> = IndexMap<K, V, RandomState>;

pub struct Sharded<K, V>([Shard<K, V>; SHARDS]);

pub struct Shard<K, V> {
    map: Mutex<Map<K, V>>,
    len: AtomicUsize,
}

impl<K, V> Default for Sharded<K, V> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Shard { map: Mutex::default(), len: AtomicUsize::new(0) }))
    }
}

impl<K: Hash + Eq, V> Sharded<K, V> {
    pub fn shard(&self, number: usize) -> &Shard<K, V> {
        &self.0[number % SHARDS]
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard<K, V>> {
        self.0.iter()
    }

    /// Removes the entries that `keep` rejects, one shard at a time, and frees the capacity left over from a
    /// spike.
    pub fn retain(&self, mut keep: impl FnMut(&mut V) -> bool) {
        for shard in self.shards() {
            shard.edit(|map| {
                map.retain(|_, value| keep(value));
                map.shrink_to(4 * map.len());
            });
        }
    }
}

impl<K, V> Shard<K, V> {
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Map<K, V>) -> T) -> T {
        let mut map = self.map.lock();
        let outcome = edit(&mut map);
        self.len.store(map.len(), Relaxed);
        outcome
    }

    /// Like [`Self::edit`], but returns `None` without taking the lock if the shard is empty.
    pub fn edit_if_any<T>(&self, edit: impl FnOnce(&mut Map<K, V>) -> Option<T>) -> Option<T> {
        if self.len.load(Relaxed) == 0 { None } else { self.edit(edit) }
    }
}
