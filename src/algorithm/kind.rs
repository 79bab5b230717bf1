//! The kinds of meter. Several algorithms can share one kind, as the three buckets do.

use super::list::with_every_meter;

macro_rules! define_kind {
    ($($kind:ident = $number:literal in $module:ident $algorithms:tt)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Kind {
            $($kind = $number,)*
        }

        impl Kind {
            /// Returns the kind that is stored as this number.
            pub fn numbered(number: u32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$kind),)*
                    _ => None,
                }
            }
        }
    };
}

with_every_meter!(define_kind);
