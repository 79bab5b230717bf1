//! An enum over the states of all the meters in `list.rs`, and dispatch from a [`Kind`] to its meter.

use bytes::TryGetError;

use super::{
    kind::Kind,
    list::with_every_meter,
    params::ChargePosition,
    rate::Rate,
    report::Report,
    state::{Charges, Definition, State},
};

macro_rules! define_any_state {
    ($($kind:ident = $number:literal in $module:ident $algorithms:tt)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum AnyState {
            $($kind(super::$module::$kind),)*
            Reported(Report),
        }

        impl AnyState {
            pub fn untouched(kind: Kind) -> Self {
                match kind {
                    $(Kind::$kind => Self::$kind(Default::default()),)*
                }
            }

            /// Decodes a state from its stored form.
            pub fn read(kind: Kind, stored: &mut &[u8]) -> Result<Self, TryGetError> {
                match kind {
                    $(Kind::$kind => Definition::read(stored).map(Self::$kind),)*
                }
            }

            /// Encodes the state in the form that [`Self::read`] decodes.
            pub fn stored(&self) -> Vec<u8> {
                let mut stored = Vec::with_capacity(32);
                match self {
                    $(Self::$kind(state) => state.write(&mut stored),)*
                    Self::Reported(_) => {}
                }
                stored
            }

            #[inline(always)]
            pub(super) fn with<T>(&self, step: impl FnOnce(&dyn State) -> T) -> T {
                match self {
                    $(Self::$kind(state) => step(state),)*
                    Self::Reported(report) => step(report),
                }
            }

            #[inline(always)]
            pub(super) fn with_mut<T>(&mut self, step: impl FnOnce(&mut dyn State) -> T) -> T {
                match self {
                    $(Self::$kind(state) => step(state),)*
                    Self::Reported(report) => step(report),
                }
            }
        }

        impl Kind {
            pub(super) fn charges(self) -> Charges {
                match self {
                    $(Self::$kind => super::$module::$kind::CHARGES,)*
                }
            }

            pub(super) fn caps_debt(self) -> bool {
                match self {
                    $(Self::$kind => super::$module::$kind::CAPS_DEBT,)*
                }
            }
        }

        impl Rate {
            /// Describes the rate, for example "bursts of 120, then 2 a second".
            pub fn in_words(&self) -> String {
                match self.algorithm.kind() {
                    $(Kind::$kind => super::$module::$kind::in_words(self),)*
                }
            }
        }
    };
}

with_every_meter!(define_any_state);

impl Kind {
    /// The inverse of [`ChargePosition::number`].
    pub fn charge_position(self, number: u64) -> Option<ChargePosition> {
        match self.charges() {
            _ if number == 0 => None,
            Charges::Merged => Some(ChargePosition::Price(number)),
            Charges::ByWindow => Some(ChargePosition::Window(number)),
            Charges::ByEntry => Some(ChargePosition::Entry(number)),
            Charges::ByPermit => Some(ChargePosition::Permit(number)),
        }
    }
}
