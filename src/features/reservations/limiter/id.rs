//! A reservation's id, which holds all that a replica needs to find its records.
//!
//! It is base64url of the address (16 bytes), the secret (16), the second of admission (5, or 0 if no record
//! is late), each record's store (4), partition (1, with the top bit set if it is late) and number (2), and a
//! checksum (4).

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use crate::{
    features::reservations::domain_tag,
    limiter::Request,
    policy::{BudgetKey, PARTITIONS},
    time::{Micros, SECOND},
};

const LATE: u8 = PARTITIONS as u8;
/// The longest id that is parsed. It has room for a record for each limit of the largest call.
const LONGEST_TEXT: usize = 256 << 10;

/// A random value that identifies one attempt at a check, and authorizes its caller to settle.
pub type Secret = [u8; 16];

/// The value from which the keys of a call's records are derived. It is never sent to a store. It starts
/// with its domain's tag, so an id whose tag is changed finds no record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(pub [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecordPlace {
    /// See [`store_tag`].
    pub store: u32,
    pub partition: u8,
    /// Distinguishes the records in one partition, since a call with very many limits has several.
    pub number: u16,
    /// The call may have been admitted without this store, so the record may not exist yet.
    pub is_late: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Id {
    pub address: Address,
    pub secret: Secret,
    /// Used only if a record is late.
    pub admitted_at: Micros,
    pub places: SmallVec<[RecordPlace; 2]>,
}

/// A hash of a store's name, which identifies the store on every replica.
pub fn store_tag(name: &str) -> u32 {
    u32::from_le_bytes(first_of(blake3::hash(name.as_bytes())))
}

pub fn first_of<const N: usize>(hash: blake3::Hash) -> [u8; N] {
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// Returns `None` if the text is no id, or is one of release 0.2's, which have no tag.
pub fn domain_tag_of(text: &[u8]) -> Option<[u8; 4]> {
    Id::parse(text)?.address.0.first_chunk().copied()
}

impl Address {
    /// Derives an address that is the same for every repeat of a check.
    fn of_request(request: &Request, request_id: &str) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("penstock request id 1");
        let mut add = |part: &[u8]| {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        };
        add(request_id.as_bytes());
        add(&request.domain);
        for descriptor in &request.descriptors {
            add(&descriptor.entries.len().to_le_bytes()[..4]);
            add(&descriptor.cost.to_le_bytes());
            add(&[descriptor.refund.into()]);
            for entry in &descriptor.entries {
                add(&entry.key);
                add(&entry.value);
            }
        }
        Self(first_of(hasher.finalize()))
    }

    pub fn key(&self, place: RecordPlace) -> BudgetKey {
        let mut input = [0; 23];
        let mut rest = &mut input[..];
        rest.put_slice(&self.0);
        rest.put_u32_le(place.store);
        rest.put_u8(place.partition);
        rest.put_u16_le(place.number);
        BudgetKey::new(first_of(blake3::hash(&input)), place.partition)
    }
}

impl Id {
    /// Makes an id with no places yet. None if the system cannot supply random numbers.
    pub fn new(request: &Request) -> Option<Self> {
        let mut random = [[0; 16]; 2];
        getrandom::fill(random.as_flattened_mut()).ok()?;
        let mut address = match &request.request_id {
            Some(request_id) => Address::of_request(request, request_id),
            None => Address(random[0]),
        };
        address.0[..4].copy_from_slice(&domain_tag(&request.domain));
        Some(Self { address, secret: random[1], admitted_at: 0, places: SmallVec::new() })
    }

    pub fn text(&self) -> String {
        let mut bytes = [&self.address.0[..], &self.rest()].concat();
        bytes.extend(first_of::<4>(blake3::hash(&bytes)));
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.get(..LONGEST_TEXT).unwrap_or(text)).ok()?;
        let (bytes, checksum) = bytes.split_last_chunk::<4>()?;
        let (address, rest) = bytes.split_first_chunk()?;
        let is_whole = *checksum == first_of(blake3::hash(bytes));
        Self::with_rest(Address(*address), rest).filter(|_| is_whole)
    }

    /// Encodes everything but the address and the checksum.
    pub fn rest(&self) -> Vec<u8> {
        let mut rest = Vec::with_capacity(21 + 7 * self.places.len());
        rest.put_slice(&self.secret);
        rest.put_uint_le(self.admitted_at / SECOND, 5);
        for place in &self.places {
            rest.put_u32_le(place.store);
            rest.put_u8(place.partition | if place.is_late { LATE } else { 0 });
            rest.put_u16_le(place.number);
        }
        rest
    }

    pub fn with_rest(address: Address, rest: &[u8]) -> Option<Self> {
        let (secret, mut rest) = rest.split_first_chunk()?;
        let admitted_at = rest.try_get_uint_le(5).ok()? * SECOND;
        let mut places = SmallVec::new();
        while !rest.is_empty() {
            let (store, byte) = (rest.try_get_u32_le().ok()?, rest.try_get_u8().ok()?);
            let (partition, number) = (byte & !LATE, rest.try_get_u16_le().ok()?);
            places.push(RecordPlace { store, partition, number, is_late: byte & LATE != 0 });
        }
        Some(Self { address, secret: *secret, admitted_at, places })
    }
}
