-- A fast path for independent calls that each write one new record, as most reservations do. FIGURE_OPENING

local NO_POSITION, NO_ADAPTIVE_LIMIT, CHARGED = string.rep('\0', 7), string.rep('\0', 8), '\1'
--- The bytes before a call's new version: its records' header, the record that it expects, and a key's number.
local BEFORE_VERSION = 8 + 9 + 2

---@param first integer
---@param width integer
---@param count integer
function decide_opening(first, width, count)
  local earlier_records, earlier_verdicts = unpack_from('<H', record_steps, record_position + 8) - 1, #verdicts
  for i = 1, count do
    -- The record already exists. Making a budget unreadable stops `decide_independent` from charging the call.
    if records[earlier_records + i] ~= '' then
      found[first + (i - 1) * width] = '?'
    end
  end
  local written = {}
  decide_independent(first, width, count, written)
  local header, sub, byte = pack('<I7I4', now, width), string.sub, string.byte
  for i = 1, count do
    local version, life, contents, at = unpack_from('<c7I7I4c0', record_steps, record_position + BEFORE_VERSION)
    local stored, own_receipts = records[earlier_records + i], ''
    record_position = at + 2 + 3 * width
    if stored ~= '' then
      verdicts[earlier_verdicts + i] = CONFLICT .. pack('<I4', #stored) .. stored
    elseif verdicts[earlier_verdicts + i] == ADMITTED then
      for check = 1, width do
        local budget, charge_position = first + (i - 1) * width + check - 1, NO_POSITION
        if byte(record_steps, at + 1 + 3 * check) == RECEIPT_OF_WINDOW then
          charge_position = sub(written[budget] or found[budget] or '', 1, 7)
        end
        own_receipts = own_receipts .. CHARGED .. charge_position .. NO_ADAPTIVE_LIMIT
      end
      stored = version .. header .. own_receipts .. contents
      call('SET', keys[keys_before_records + earlier_records + i], stored, 'EXAT', expiry(now + life))
    end
  end
end
