-- A fast path for calls that each write one new record, as most reservations do, and whose budgets no other step
-- uses. It saves 21% of Redis's CPU in the benchmark's `reserve`.

local NO_POSITION, NO_ADAPTIVE_LIMIT, CHARGED = string.rep('\0', 7), string.rep('\0', 8), '\1'
--- The bytes before a call's new version: its records' header, the record that it expects, and a key's number.
local BEFORE_VERSION = 8 + 9 + 2

--- Decides `count` calls of `width` plain checks each, on consecutive budgets starting at `first`. Each budget is
--- written at once, bypassing budgets.lua.
---@param first integer
---@param width integer
---@param count integer
---@param written table<integer, string>  Gets the new stored form of each budget that changes.
local function decide_independent(first, width, count, written)
  local params, meter, current_check
  for start = first, first + width * (count - 1), width do
    local verdict = ADMITTED
    -- A call is all or nothing, so the negative turns test its later checks before any check is charged.
    for turn = 1 - width, width - 1 do
      local check = turn < 0 and -turn or turn
      if check ~= current_check then
        params, current_check = all_params[unpack_from('<H', steps, position + 2 * check)], check
        meter = params.meter --[[@as Meter]]
      end
      local budget, used, room, changed = start + check, nil, nil, nil
      local stored, key = found[budget], keys[budget]
      if not stored then
        stored, found[budget] = meter.blank, meter.blank
      end
      if #stored == #meter.blank then
        used, room, changed = meter.open(stored, params, key, true)
      end
      if not used then
        found[budget], verdict = meter.blank, UNREADABLE
      elseif verdict ~= UNREADABLE then
        local due = verdict == ADMITTED or params.action == CHARGE_ALWAYS
        if params.need > room then
          verdict, due = DENIED, params.charges_if_over
        end
        local amount = used + params.cost <= params.ceiling and params.cost or params.ceiling - used
        if turn >= 0 and due and amount > 0 then
          meter.charge(amount, params)
          changed = true
        end
        if turn >= 0 and changed then
          local ends, ended
          stored, ends, ended = meter.close()
          write(key, stored, ends, ended)
          written[budget] = stored
        end
      end
    end
    verdicts[#verdicts + 1] = verdict
  end
  position = position + 2 * width
end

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
