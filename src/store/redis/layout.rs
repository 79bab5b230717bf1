//! What Rust and the decision script must agree on, in one table each. `lua/layout.lua` is written
//! from them, and a test holds it to that.

use bytes::BufMut;

use crate::algorithm::{ChargePosition, Params};

/// How a step of a batch reads: see `batch/command.rs`.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Sweep = 0,
    Run = 1,
    Call = 2,
    Plain = 3,
    Guarded = 4,
    Shared = 5,
    Recorded = 6,
    Opening = 7,
}

/// What a check tells an adaptive limit: see `pools.rs`.
pub enum SampleKind {
    None = 0,
    Overloaded = 1,
    Served = 2,
    Crowded = 3,
}

/// The script's whole reply if the node has refused one of its undeclared keys.
pub const REFUSED: u8 = 0;

/// What a check's receipt is to say, besides whether it was charged: see `records.rs`.
pub enum ReceiptKind {
    None = 0,
    Window = 1,
    Entry = 2,
    Price = 3,
    Level = 4,
}

enum Field {
    Number(fn(&Params) -> u64),
    Flag(fn(&Params) -> bool),
}

/// Each travels as a little-endian double, in this order.
const PARAMS: &[(&str, Field)] = &[
    ("kind_number", Field::Number(|params| params.kind as u64)),
    ("action", Field::Number(|params| params.action as u64)),
    ("even_over", Field::Flag(|params| params.action.charges(false, false))),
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

/// Lua that reads a batch's only parameters into locals: see `inline.rs`.
pub fn read_only_terms() -> String {
    let names: Vec<_> = PARAMS.iter().map(|(name, _)| format!("terms_{name}")).collect();
    format!("local {} = unpack_from('<{}', ARGV[1])\n", names.join(", "), "d".repeat(PARAMS.len()))
}

/// Makes Lua use those locals.
pub fn terms_as_locals(source: &str) -> String {
    PARAMS.iter().fold(source.to_owned(), |source, (name, field)| {
        let local = match field {
            Field::Number(_) => format!("terms_{name}"),
            Field::Flag(_) => format!("(terms_{name} == 1)"),
        };
        source.replace(&format!("terms.{name}"), &local)
    })
}

/// What Lua's `struct` reads as `Hc0`.
pub fn put_with_length(packed: &mut Vec<u8>, put: impl FnOnce(&mut Vec<u8>)) {
    packed.put_u16_le(0);
    let start = packed.len();
    put(packed);
    let length = (packed.len() - start) as u16;
    packed[start - 2..start].copy_from_slice(&length.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::Action;

    const CONSTANTS: &[(&str, u8)] = &[
        ("CHARGE_ADMITTED", Action::ChargeAdmitted as u8),
        ("CHARGE_ALWAYS", Action::ChargeAlways as u8),
        ("REFUND", Action::Refund as u8),
        ("SWEEP", Form::Sweep as u8),
        ("RUN", Form::Run as u8),
        ("PLAIN", Form::Plain as u8),
        ("GUARDED", Form::Guarded as u8),
        ("SHARED", Form::Shared as u8),
        ("RECORDED", Form::Recorded as u8),
        ("OPENING", Form::Opening as u8),
        ("CHECK_SIZE", 3 * size_of::<u16>() as u8),
        ("FIRST_UNDECLARED_KEY", 5),
        ("REFUSED", REFUSED),
        ("MARK_OF_WINDOW", ReceiptKind::Window as u8),
        ("MARK_OF_ENTRY", ReceiptKind::Entry as u8),
        ("MARK_OF_PRICE", ReceiptKind::Price as u8),
        ("MARK_OF_LEVEL", ReceiptKind::Level as u8),
    ];

    #[test]
    fn the_lua_file_is_what_the_tables_give() {
        let mut lua =
            "-- Written from the tables of store/redis/layout.rs, whose test prints it anew.\n\n"
                .to_owned();
        lua.extend(CONSTANTS.iter().map(|(name, number)| format!("local {name} = {number}\n")));
        lua += "\n---@param packed string\n---@param position integer\n---@return Terms, integer\n";
        lua += "local function read_terms(packed, position)\n  local\n";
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
        assert!(lua == include_str!("lua/layout.lua"), "lua/layout.lua must be:\n{lua}");
    }
}
