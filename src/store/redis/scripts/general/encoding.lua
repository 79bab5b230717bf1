-- Written from the tables of batch/encoding.rs, whose test prints it.

local CHARGE_ADMITTED = 0
local CHARGE_ALWAYS = 1
local REFUND = 2
local IDENTICAL = 1
local PLAIN = 3
local FAIR_BUCKET = 4
local RECORDED = 5
local OPENING = 6
local CHECK_SIZE = 6
local RECEIPT_OF_WINDOW = 1
local RECEIPT_OF_ENTRY = 2
local RECEIPT_OF_PRICE = 3
local RECEIPT_OF_ADAPTIVE = 4
local RECEIPT_OF_WAIT = 5

---@param packed string
---@param position integer
---@return Params, integer
local function read_params(packed, position)
  local
    kind_number,
    action,
    charges_if_over,
    shadow,
    period,
    rate,
    capacity,
    slack,
    need,
    cost,
    ceiling,
    charge_position,
    boundary,
    next_boundary,
    after = struct.unpack('<dddddddddddddd', packed, position)
  return {
    kind_number = kind_number,
    action = action,
    charges_if_over = charges_if_over == 1,
    shadow = shadow == 1,
    period = period,
    rate = rate,
    capacity = capacity,
    slack = slack,
    need = need,
    cost = cost,
    ceiling = ceiling,
    charge_position = charge_position,
    boundary = boundary,
    next_boundary = next_boundary,
  }, after
end
