-- Two windows' counts, the earlier weighted by how much of it the trailing period still covers.

local sliding_counter = { blank = string.rep('\0', 21) }
local ends, previous, current, period, ended = 0, 0, 0, 0, 0

---@param stored string
---@param terms Terms
---@return number? used, number? room
function sliding_counter.open(stored, terms)
  ended, previous, current = unpack_from('<I7I7I7', stored)
  if ended > 2 * EXACT or previous + current > EXACT then
    return nil
  end
  ends, period = ended, terms.period
  if now >= ends then
    ends = now - now % period + period
    previous, current = ends == ended + period and current or 0, 0
  end
  local used = divide(previous, min(ends - now, period), period - 1, period) + current
  return used, terms.capacity - used
end

---@param amount number
function sliding_counter.charge(amount)
  current = current + amount
end

---@param amount number
function sliding_counter.refund(amount)
  local from_current = min(amount, current)
  previous, current = max(previous - (amount - from_current), 0), current - from_current
end

---@return string, number, number
function sliding_counter.close()
  return pack('<I7I7I7', ends, previous, current), ends + period, ended + period
end

return sliding_counter
