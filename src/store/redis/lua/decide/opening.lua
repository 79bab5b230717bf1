-- A sweep in which each call writes one new record. Most reservations are opened so.

local NO_POSITION, NO_LEVEL, CHARGED = string.rep('\0', 7), string.rep('\0', 8), '\1'
--- The counts and the length in front of a call's records, the record that it expects, and a key's number.
local BEFORE_VERSION = 8 + 9 + 2

--- What each budget has become, by its key.
---@type table<string, string>
local written, write_budget = {}, write
write = function(key, stored, ends, ended)
  written[key] = stored
  write_budget(key, stored, ends, ended)
end

---@param first integer
---@param width integer
---@param count integer
local function decide_opening(first, width, count)
  local before, earlier_verdicts = unpack_from('<H', record_steps, record_position + 8) - 1, #verdicts
  for i = 1, count do
    -- The sweep takes this for unreadable, and so charges none of the call's budgets.
    if records[before + i] ~= '' then
      found[first + (i - 1) * width] = '?'
    end
  end
  decide_sweep(first, width, count)
  local header, sub, byte = pack('<I7I4', now, width), string.sub, string.byte
  for i = 1, count do
    local version, life, contents, at = unpack_from('<c7I7I4c0', record_steps, record_position + BEFORE_VERSION)
    local stored, receipts = records[before + i], ''
    record_position = at + 2 + 3 * width
    if stored ~= '' then
      verdicts[earlier_verdicts + i] = CONFLICT .. pack('<I4', #stored) .. stored
    elseif verdicts[earlier_verdicts + i] == ADMITTED then
      for check = 1, width do
        local budget, charge_position = first + (i - 1) * width + check - 1, NO_POSITION
        if byte(record_steps, at + 1 + 3 * check) == RECEIPT_OF_WINDOW then
          charge_position = sub(written[keys[budget]] or found[budget] or '', 1, 7)
        end
        receipts = receipts .. CHARGED .. charge_position .. NO_LEVEL
      end
      stored = version .. header .. receipts .. contents
      call('SET', keys[keys_before_records + before + i], stored, 'EXAT', expiry(now + life))
    end
  end
end
