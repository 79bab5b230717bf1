-- The step that most batches consist of. Its calls to functions are whole statements, for inline.rs.

--- Decides `count` calls of `width` enforced checks each, on a range of keys that nothing else in the
--- batch touches. So each budget is written at once, without edits.lua.
---@param first integer
---@param width integer
---@param count integer
local function decide_sweep(first, width, count)
  local terms, check_in_hand
  for start = first, first + width * (count - 1), width do
    local verdict = ADMITTED
    -- All or nothing: the turns below zero look at the later checks before any is charged.
    for turn = 1 - width, width - 1 do
      local check = turn < 0 and -turn or turn
      if all_terms and check ~= check_in_hand then
        terms, check_in_hand = all_terms[unpack_from('<H', steps, position + 2 * check)], check
      end
      local budget, used, room, changed = start + check, nil, nil, nil
      local stored, key = found[budget], keys[budget]
      if not stored then
        stored, found[budget] = terms.kind.blank, terms.kind.blank
      end
      if #stored == #terms.kind.blank then
        used, room, changed = terms.kind.open(stored, terms, key, true)
      end
      if not used then
        found[budget], verdict = terms.kind.blank, UNREADABLE
      elseif verdict ~= UNREADABLE then
        local due = verdict == ADMITTED or terms.action == CHARGE_ALWAYS
        if terms.need > room then
          verdict, due = DENIED, terms.even_over
        end
        local amount = used + terms.cost <= terms.ceiling and terms.cost or terms.ceiling - used
        if turn >= 0 and due and amount > 0 then
          terms.kind.charge(amount, terms)
          changed = true
        end
        if turn >= 0 and changed then
          local ends, ended
          stored, ends, ended = terms.kind.close()
          write(key, stored, ends, ended)
        end
      end
    end
    verdicts[#verdicts + 1] = verdict
  end
  position = position + 2 * width
end
