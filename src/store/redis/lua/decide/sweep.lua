-- The step that most batches consist of. Its calls to functions are whole statements, for inline.rs.

--- Decides `count` calls of `width` enforced checks each, on a range of keys that nothing else in the
--- batch touches. So each budget is written at once, without edits.lua.
---@param first integer
---@param width integer
---@param count integer
local function decide_sweep(first, width, count)
  local params, check_in_hand
  for start = first, first + width * (count - 1), width do
    local verdict = ADMITTED
    -- All or nothing: the turns below zero look at the later checks before any is charged.
    for turn = 1 - width, width - 1 do
      local check = turn < 0 and -turn or turn
      if all_params and check ~= check_in_hand then
        params, check_in_hand = all_params[unpack_from('<H', steps, position + 2 * check)], check
      end
      local budget, used, room, changed = start + check, nil, nil, nil
      local stored, key = found[budget], keys[budget]
      if not stored then
        stored, found[budget] = params.kind.blank, params.kind.blank
      end
      if #stored == #params.kind.blank then
        used, room, changed = params.kind.open(stored, params, key, true)
      end
      if not used then
        found[budget], verdict = params.kind.blank, UNREADABLE
      elseif verdict ~= UNREADABLE then
        local due = verdict == ADMITTED or params.action == CHARGE_ALWAYS
        if params.need > room then
          verdict, due = DENIED, params.even_over
        end
        local amount = used + params.cost <= params.ceiling and params.cost or params.ceiling - used
        if turn >= 0 and due and amount > 0 then
          params.kind.charge(amount, params)
          changed = true
        end
        if turn >= 0 and changed then
          local ends, ended
          stored, ends, ended = params.kind.close()
          write(key, stored, ends, ended)
        end
      end
    end
    verdicts[#verdicts + 1] = verdict
  end
  position = position + 2 * width
end
