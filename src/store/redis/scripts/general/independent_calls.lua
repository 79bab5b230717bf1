-- A fast path for calls whose budgets no other step uses. FIGURE_INDEPENDENT

--- Decides `count` calls of `width` plain checks each, on consecutive budgets starting at `first`. Each budget is
--- written at once, bypassing budgets.lua.
---@param first integer
---@param width integer
---@param count integer
---@param written? table<integer, string>  Gets the new stored form of each budget that changes.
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
          if written then
            written[budget] = stored
          end
        end
      end
    end
    verdicts[#verdicts + 1] = verdict
  end
  position = position + 2 * width
end
