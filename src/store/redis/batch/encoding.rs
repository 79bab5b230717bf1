//! The numbers that Rust and the general script must agree on. A test checks that
//! `scripts/general/encoding.lua` matches these tables.

use bytes::BufMut;

use crate::algorithm::{ChargePosition, Params};

/// The first of the four `u16` that begin a step. Each variant's comment lists the other three.
#[derive(Clone, Copy, PartialEq)]
pub enum StepKind {
    /// Budget, parameters, number of calls.
    Identical = 1,
    /// 1 if vetoed, number of feature entries, number of checks. Each check follows as budget, parameters and
    /// quota, and then come the feature entries.
    Call = 2,
    /// Like `Call`, for a call whose checks are all plain.
    Plain = 3,
    /// The pool's budget, parameters, number of calls. For each call, the tenant's budget and the feature's arguments
    /// follow.
    FairBucket = 4,
    /// The placeholder's budget or 0, and the two halves of the length in bytes of the step that follows.
    /// That step is a call with records.
    Recorded = 5,
    /// First budget, checks per call, number of calls. Each check's parameter number follows. The calls are
    /// independent, and each writes one new record.
    Opening = 6,
}

/// The script's whole reply if the node has refused one of its undeclared keys.
pub const REFUSED: u8 = 0;

/// What a check's receipt holds, besides whether the check was charged: see `records.rs`.
pub enum ReceiptKind {
    None = 0,
    Window = 1,
    Entry = 2,
    Price = 3,
    Adaptive = 4,
    Wait = 5,
}

enum Field {
    Number(fn(&Params) -> u64),
    Flag(fn(&Params) -> bool),
}

/// Each field is sent as a little-endian double, in this order.
const PARAMS: &[(&str, Field)] = &[
    ("kind_number", Field::Number(|params| params.kind as u64)),
    ("action", Field::Number(|params| params.action as u64)),
    ("charges_if_over", Field::Flag(|params| params.action.charges(false, false))),
    ("shadow", Field::Flag(|params| params.shadow)),
    ("period", Field::Number(|params| params.period)),
    ("rate", Field::Number(|params| params.rate)),
    ("capacity", Field::Number(|params| params.capacity)),
    ("slack", Field::Number(|params| params.slack)),
    ("need", Field::Number(|params| params.need)),
    ("cost", Field::Number(|params| params.cost)),
    ("ceiling", Field::Number(|params| params.ceiling)),
    ("charge_position", Field::Number(|params| ChargePosition::number(params.charge_position))),
    ("boundary", Field::Number(|params| params.boundaries.first)),
    ("next_boundary", Field::Number(|params| params.boundaries.second)),
];

pub fn write_params(params: &Params, packed: &mut Vec<u8>) {
    for (_, field) in PARAMS {
        packed.put_f64_le(match field {
            Field::Number(of) => of(params) as f64,
            Field::Flag(of) => u8::from(of(params)).into(),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::Action;

    const CONSTANTS: &[(&str, u8)] = &[
        ("CHARGE_ADMITTED", Action::ChargeAdmitted as u8),
        ("CHARGE_ALWAYS", Action::ChargeAlways as u8),
        ("REFUND", Action::Refund as u8),
        ("IDENTICAL", StepKind::Identical as u8),
        ("PLAIN", StepKind::Plain as u8),
        ("FAIR_BUCKET", StepKind::FairBucket as u8),
        ("RECORDED", StepKind::Recorded as u8),
        ("OPENING", StepKind::Opening as u8),
        ("CHECK_SIZE", 3 * size_of::<u16>() as u8),
        ("RECEIPT_OF_WINDOW", ReceiptKind::Window as u8),
        ("RECEIPT_OF_ENTRY", ReceiptKind::Entry as u8),
        ("RECEIPT_OF_PRICE", ReceiptKind::Price as u8),
        ("RECEIPT_OF_ADAPTIVE", ReceiptKind::Adaptive as u8),
        ("RECEIPT_OF_WAIT", ReceiptKind::Wait as u8),
    ];

    #[test]
    fn the_lua_file_is_what_the_tables_give() {
        let mut lua =
            "-- Written from the tables of batch/encoding.rs, whose test prints it.\n\n".to_owned();
        lua.extend(CONSTANTS.iter().map(|(name, number)| format!("local {name} = {number}\n")));
        lua +=
            "\n---@param packed string\n---@param position integer\n---@return Params, integer\n";
        lua += "local function read_params(packed, position)\n  local\n";
        lua.extend(PARAMS.iter().map(|(name, _)| format!("    {name},\n")));
        lua += &format!(
            "    after = struct.unpack('<{}', packed, position)\n",
            "d".repeat(PARAMS.len())
        );
        lua += "  return {\n";
        lua.extend(PARAMS.iter().map(|(name, field)| match field {
            Field::Number(_) => format!("    {name} = {name},\n"),
            Field::Flag(_) => format!("    {name} = {name} == 1,\n"),
        }));
        lua += "  }, after\nend\n";
        assert!(
            lua == include_str!("../scripts/general/encoding.lua"),
            "scripts/general/encoding.lua must be:\n{lua}"
        );
    }
}
