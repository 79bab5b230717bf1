//! Limits on the contents of a message. An empty list item takes two bytes on the wire but forty times that
//! in memory, so the lists of a long message are counted before it is decoded.

use tonic::Status;

use super::fields::fields;

/// A message up to this size is decoded without being checked first, since it is too small to do harm.
pub const CHECK_FIRST_ABOVE: usize = MAX_DOMAIN_BYTES;

/// The domain is limited because it is processed, and quoted in an explanation, once for each descriptor.
pub const MAX_DOMAIN_BYTES: usize = 1024;

/// The maximum number of items in a list or a map.
#[derive(Clone, Copy)]
pub struct ListLimit {
    holder: &'static str,
    field: &'static str,
    most: usize,
}

const DESCRIPTORS: ListLimit = ListLimit { holder: "a call", field: "descriptors", most: 1024 };
const ENTRIES: ListLimit = ListLimit { holder: "a descriptor", field: "entries", most: 64 };
const AMOUNTS: ListLimit = ListLimit { holder: "a call", field: "amounts", most: 64 };
pub const OVERRIDES: ListLimit = ListLimit { holder: "an import", field: "overrides", most: 1000 };
const RESOURCES: ListLimit = ListLimit { holder: "a response", field: "resources", most: 100_000 };

impl ListLimit {
    /// Returns the limit on request fields with this name, if there is one.
    pub fn of_field(name: &str) -> Option<Self> {
        [DESCRIPTORS, ENTRIES, AMOUNTS, OVERRIDES].into_iter().find(|limit| limit.field == name)
    }

    pub fn check(self, count: usize) -> Result<(), Status> {
        let Self { holder, field, most } = self;
        match count <= most {
            true => Ok(()),
            false => Err(Status::invalid_argument(format!("{holder} has at most {most} {field}"))),
        }
    }

    /// Counts the fields with this number in an encoded message. Fails as soon as the limit is exceeded.
    fn count_in(self, message: &[u8], number: u32) -> Result<usize, Status> {
        let mut count = 0;
        for (_, bytes) in fields(message).filter(|field| field.0 == number) {
            // prost would decode this as a map entry despite its wire type, and could then find more entries
            // that were not counted here.
            if bytes.is_none() {
                let cause = format!("`{}` has the wrong wire type", self.field);
                return Err(Status::invalid_argument(cause));
            }
            count += 1;
            self.check(count)?;
        }
        Ok(count)
    }
}

/// Checks the numbers of descriptors and entries. `entries` yields the entry count of each descriptor.
pub fn check_counts(mut entries: impl ExactSizeIterator<Item = usize>) -> Result<(), Status> {
    DESCRIPTORS.check(entries.len())?;
    entries.try_for_each(|count| ENTRIES.check(count))
}

pub fn check_domain(domain: &[u8]) -> Result<(), Status> {
    if domain.len() > MAX_DOMAIN_BYTES {
        let cause = format!("`domain` has at most {MAX_DOMAIN_BYTES} bytes");
        return Err(Status::invalid_argument(cause));
    }
    Ok(())
}

/// Checks an encoded message of the type `name`, and returns the total number of entries in its descriptors.
/// The field numbers come from the `.proto` files.
pub(super) fn check_protobuf(name: &str, message: &[u8]) -> Result<usize, Status> {
    match name {
        "RateLimitRequest" => check_call(message),
        "CheckRequest" => AMOUNTS.count_in(message, 4).and_then(|_| check_call(message)),
        "SettleRequest" => AMOUNTS.count_in(message, 3).map(|_| 0),
        "DiscoveryResponse" => RESOURCES.count_in(message, 2).map(|_| 0),
        _ => Ok(0),
    }
}

fn check_call(message: &[u8]) -> Result<usize, Status> {
    let (mut descriptors, mut entries) = (0, 0);
    for field in fields(message) {
        match field {
            (1, Some(domain)) => check_domain(domain)?,
            (2, Some(descriptor)) => {
                descriptors += 1;
                DESCRIPTORS.check(descriptors)?;
                entries += ENTRIES.count_in(descriptor, 1)?;
            }
            _ => {}
        }
    }
    Ok(entries)
}
