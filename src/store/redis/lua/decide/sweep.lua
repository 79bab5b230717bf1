-- The step that most batches consist of.

--- Decides one call for each of a range of keys that nothing else in the batch touches. Most
--- traffic comes this way, so the loop spells out what edits.lua does.
---@param first integer
---@param terms Terms
---@param count integer
local function decide_sweep(first, terms, count)
  local kind = terms.kind --[[@as Kind]]
  local need, cost, ceiling = terms.need, terms.cost, terms.ceiling
  local take, add, close, blank = kind.open, kind.charge, kind.close, kind.blank
  local always, size, offset = terms.even_over, #blank, #verdicts + 1 - first
  for budget = first, first + count - 1 do
    local stored, key, used, room, changed = found[budget], keys[budget], nil, nil, nil
    if not stored then
      stored, found[budget] = blank, blank
    end
    if #stored == size then
      used, room, changed = take(stored, terms, key, true)
    end
    if used then
      local fits, amount = need <= room, used + cost <= ceiling and cost or ceiling - used
      if (fits or always) and amount > 0 then
        add(amount, terms)
        changed = true
      end
      if changed then
        write(key, close())
      end
      verdicts[offset + budget] = fits and ADMITTED or DENIED
    else
      found[budget], verdicts[offset + budget] = blank, UNREADABLE
    end
  end
end
