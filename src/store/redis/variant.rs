//! The decision script, in as many variants as there are shapes of batch.
//!
//! A script pays on every call for each function that it defines, so a variant holds only the pieces
//! that its batches need. A policy uses a handful of the few hundred that there can be.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::{inline, script::Script};
use crate::algorithm::{Kind, with_every_meter};

macro_rules! lua {
    ($name:expr) => {
        include_str!(concat!("lua/", $name, ".lua"))
    };
}

macro_rules! list_meters {
    ($($kind:ident = $number:literal in $module:ident $algorithms:tt)*) => {
        &[$((Kind::$kind, lua!(concat!("meters/", stringify!($module)))),)*]
    };
}

const METERS: &[(Kind, &str)] = with_every_meter!(list_meters);
/// What every script that touches budgets starts with.
const BASICS: &str = concat!(lua!("clock"), lua!("layout"), lua!("arithmetic"));

/// How a batch's keys reach the script.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Keys {
    Declared,
    /// Behind one that only routes the script: see `Mode::routing_key_of`.
    Anchored,
    /// They lie in several slots of a Cluster node, so all but the first are arguments.
    Spanning,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    /// None if the batch has several.
    pub only_kind: Option<Kind>,
    pub keys: Keys,
    pub only_sweeps: bool,
    /// Every check of the batch has the same parameters.
    pub has_one_limit: bool,
    pub has_classic_keys: bool,
    pub has_blocks: bool,
    /// It has calls of one check each on a fair bucket.
    pub has_shares: bool,
    /// It has any other call on a pool.
    pub has_pools: bool,
    pub may_be_full: bool,
    pub has_records: bool,
    /// It has sweeps that write records.
    pub has_openings: bool,
}

impl Variant {
    pub fn script(self) -> Arc<Script> {
        static JOINED: LazyLock<RwLock<HashMap<Variant, Arc<Script>>>> =
            LazyLock::new(RwLock::default);
        let known = JOINED.read().get(&self).cloned();
        known.unwrap_or_else(|| JOINED.write().entry(self).or_insert(self.join().into()).clone())
    }

    fn join(self) -> Script {
        let steps = self.steps();
        let meter = METERS.iter().find(|(kind, _)| self.only_kind == Some(*kind));
        Script::joined(match meter {
            Some((_, meter)) if self.only_sweeps && self.has_one_limit => {
                // classic.lua and opening.lua put other functions in the place of `write`.
                inline::sweeps(BASICS, meter, &steps, !self.has_classic_keys && !self.has_openings)
            }
            _ => [BASICS, &modules(self.only_kind), lua!("decide/terms"), &steps].concat(),
        })
    }

    fn steps(self) -> String {
        let mut pieces = vec![lua!("decide/start")];
        pieces.extend(match self.keys {
            Keys::Declared => &[lua!("decide/read_declared")][..],
            Keys::Anchored => &[lua!("decide/anchor"), lua!("decide/read_declared")],
            Keys::Spanning => &[lua!("decide/read_spanning")],
        });
        pieces.extend(self.may_be_full.then_some(lua!("decide/full")));
        pieces.push(lua!("write"));
        pieces.extend(self.has_classic_keys.then_some(lua!("decide/classic")));
        pieces.push(lua!("decide/sweep"));
        pieces.extend(self.has_records.then_some(lua!("decide/read_records")));
        pieces.extend(self.has_openings.then_some(lua!("decide/opening")));
        if self.only_sweeps && self.has_openings {
            pieces.push(lua!("decide/only_openings"));
        } else if self.only_sweeps {
            pieces.push(lua!("decide/only_sweeps"));
        } else {
            pieces.extend([lua!("edits"), lua!("decide/call")]);
            pieces.extend(self.has_blocks.then_some(lua!("decide/blocks")));
            pieces.extend((self.has_shares || self.has_pools).then_some(lua!("decide/fair")));
            pieces.extend(self.has_shares.then_some(lua!("decide/shared")));
            pieces.extend(
                self.has_pools.then_some(concat!(lua!("decide/adaptive"), lua!("decide/pools"))),
            );
            pieces.push(lua!("decide/steps"));
            pieces.extend(self.has_records.then_some(lua!("decide/records")));
            pieces.push(lua!("decide/all_steps"));
            pieces.extend(self.has_records.then_some(lua!("decide/undecided")));
            pieces.push(lua!("decide/write_edits"));
        }
        pieces.push(lua!("decide/reply"));
        pieces.concat()
    }
}

/// Each meter's file as a function, under the number of its `Kind`.
fn modules(only_kind: Option<Kind>) -> String {
    let meters = METERS.iter().filter(|(kind, _)| only_kind.is_none_or(|only| only == *kind));
    let module = |&(kind, source)| format!("modules[{}] = function()\n{source}end\n", kind as u8);
    lua!("modules").to_owned() + &meters.map(module).collect::<String>()
}
