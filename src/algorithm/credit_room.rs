//! The room that a budget's credit adds to its fixed window.

/// The figures are those from before the call that is being decided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CreditRoom {
    /// The part of the window's usage that credit has not paid for.
    pub own_used: u64,
    /// The part that it has paid for.
    pub credit_used: u64,
    pub left: u64,
    /// The credit admits nothing, as under an override of 0.
    pub is_suspended: bool,
}

impl CreditRoom {
    /// Returns the usage that the window may reach. Usage above a lowered limit takes no credit.
    pub(super) fn capacity(&self, limit: u64) -> u64 {
        match self.is_suspended {
            true => limit,
            false => limit.max(self.own_used) + self.credit_used + self.left,
        }
    }

    pub(super) fn in_next_window(self) -> Self {
        Self { own_used: 0, credit_used: 0, ..self }
    }
}
