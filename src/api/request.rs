//! What every service asks of a call, and how it reports the store's failure.

use tonic::Status;

use crate::{limiter::Request, proto, store::Failure};

pub fn checked(request: Request) -> Result<Request, Status> {
    if request.domain.is_empty() {
        return Err(Status::invalid_argument("`domain` must not be empty"));
    }
    if request.descriptors.is_empty() {
        return Err(Status::invalid_argument("`descriptors` must not be empty"));
    }
    proto::check_counts(request.descriptors.iter().map(|descriptor| descriptor.entries.len()))?;
    Ok(request)
}

pub fn unavailable(failure: Failure) -> Status {
    Status::unavailable(failure.to_string())
}
