//! The flags of `serve` that were set through `PENSTOCK_*` variables. They win over the Go service's.

use clap::{ArgMatches, parser::ValueSource};

/// A flag is named by its field in `cli::serve`: `grpc_addr` for `PENSTOCK_GRPC_ADDR`.
pub struct NativeFlags(ArgMatches);

impl NativeFlags {
    pub fn new(matches: ArgMatches) -> Self {
        Self(matches)
    }

    /// Whether the flag was given, as opposed to having its default value.
    pub(super) fn is_set(&self, flag: &str) -> bool {
        self.0.value_source(flag).is_some_and(|source| source != ValueSource::DefaultValue)
    }

    /// The value of a flag that is set. `T` must be its field's type, less any `Option`.
    pub(super) fn get<T: Clone + Send + Sync + 'static>(&self, flag: &str) -> Option<T> {
        self.0.get_one(flag).filter(|_| self.is_set(flag)).cloned()
    }

    pub(super) fn get_list(&self, flag: &str) -> Option<Vec<String>> {
        self.0.get_many(flag).map(|values| values.cloned().collect())
    }
}
