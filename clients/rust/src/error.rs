//! What can go wrong. A denial is no error, and nor is a check while Penstock is away.

/// Why a client could not be built, or a call not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An address, a timeout, the TLS settings, the token or the system's random numbers cannot be used.
    #[error("{0}")]
    Settings(String),
    /// Penstock has refused the call as malformed, too large or not permitted, or a settle for its amounts.
    #[error("Penstock refused the call: {0}")]
    Refused(String),
    /// No attempt at a settle was confirmed. The estimate may stay, and the slots wait for `hold`.
    #[error("Penstock did not confirm the settle: {0}")]
    Unsettled(String),
}
