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
---@param terms Terms
function sliding_counter.charge(amount, terms)
  if terms.mark == 0 or terms.mark == ends then
    current = current + amount
  elseif terms.mark == ends - period then
    previous = min(previous + amount, terms.ceiling - current)
  end
end

---@param amount number
---@param terms Terms
function sliding_counter.refund(amount, terms)
  if terms.mark == 0 or terms.mark == ends then
    current, amount = max(current - amount, 0), max(amount - current, 0)
  end
  if terms.mark == 0 or terms.mark == ends - period then
    previous = max(previous - amount, 0)
  end
end

---@return string, number, number
function sliding_counter.close()
  return pack('<I7I7I7', ends, previous, current), ends + period, ended + period
end

return sliding_counter
