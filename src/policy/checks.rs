//! Checks that span several limits or rules. Conflicts are errors, and likely mistakes are warnings.

pub mod changes;
pub mod lint;
pub mod named_budgets;
pub mod sharing;
