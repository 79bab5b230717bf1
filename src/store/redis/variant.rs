//! The decision script, in as many variants as there are shapes of batch.
//!
//! A script pays on every call for each function that it defines, so a variant holds only the pieces
//! that its batches need. A policy uses a handful of the few hundred that there can be.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::script::Script;
use crate::algorithm::{Kind, with_every_meter};

macro_rules! lua {
    ($name:expr) => {
        include_str!(concat!("lua/", $name, ".lua"))
    };
}

/// Each meter's file becomes a function, under the number of its `Kind`.
macro_rules! list_meters {
    ($($kind:ident = $number:literal in $module:ident $algorithms:tt)*) => {
        &[$((
            Kind::$kind,
            concat!(
                "modules[", $number, "] = function()\n",
                lua!(concat!("meters/", stringify!($module))),
                "end\n",
            ),
        ),)*]
    };
}

const METERS: &[(Kind, &str)] = with_every_meter!(list_meters);

pub static SETTLE: LazyLock<Script> = LazyLock::new(|| {
    let own =
        [lua!("records"), lua!("settle/start"), lua!("write"), lua!("edits"), lua!("settle/amend")];
    Script::joined(&[&with_meters(None)[..], &own].concat())
});

/// How a batch's keys reach the script.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Keys {
    Declared,
    /// Behind one that only routes the script: see `Mode::anchor_of`.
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
    pub has_classic_keys: bool,
    pub may_be_full: bool,
    pub has_riders: bool,
}

impl Variant {
    pub fn script(self) -> Arc<Script> {
        static JOINED: LazyLock<RwLock<HashMap<Variant, Arc<Script>>>> =
            LazyLock::new(RwLock::default);
        let known = JOINED.read().get(&self).cloned();
        known.unwrap_or_else(|| JOINED.write().entry(self).or_insert(self.join().into()).clone())
    }

    fn join(self) -> Script {
        let mut pieces = with_meters(self.only_kind);
        pieces.push(lua!("decide/start"));
        pieces.extend(match self.keys {
            Keys::Declared => &[lua!("decide/read_declared")][..],
            Keys::Anchored => &[lua!("decide/anchor"), lua!("decide/read_declared")],
            Keys::Spanning => &[lua!("decide/read_spanning")],
        });
        pieces.extend(self.may_be_full.then_some(lua!("decide/full")));
        pieces.push(lua!("write"));
        pieces.extend(self.has_classic_keys.then_some(lua!("decide/classic")));
        pieces.push(lua!("decide/sweep"));
        pieces.extend(match self.only_sweeps {
            true => &[lua!("decide/only_sweeps")][..],
            false => &[lua!("edits"), lua!("decide/call"), lua!("decide/all_steps")],
        });
        if self.has_riders {
            pieces.extend([lua!("records"), lua!("decide/reserve")]);
        }
        pieces.push(lua!("decide/reply"));
        Script::joined(&pieces)
    }
}

/// What every script that touches budgets starts with.
fn with_meters(only_kind: Option<Kind>) -> Vec<&'static str> {
    let meters = METERS.iter().filter(|(kind, _)| only_kind.is_none_or(|only| only == *kind));
    let start = [lua!("clock"), lua!("layout"), lua!("arithmetic")];
    start.into_iter().chain(meters.map(|(_, source)| *source)).collect()
}
