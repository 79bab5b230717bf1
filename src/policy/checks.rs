//! Checks that need more than one limit or rule: conflicts, which are refused, and likely mistakes,
//! which load with a warning.

pub mod changes;
pub mod lint;
pub mod named_budgets;
pub mod sharing;
