-- The sliding-counter meter: two windows' counts, the earlier weighted by its overlap with the trailing period.

local sliding_counter = { blank = string.rep('\0', 21) }
local ends, previous, current, period, ended = 0, 0, 0, 0, 0

---@param stored string
---@param params Params
---@return number? used, number? room
function sliding_counter.open(stored, params)
  ended, previous, current = unpack_from('<I7I7I7', stored)
  if ended > 2 * EXACT or previous + current > EXACT then
    return nil
  end
  ends, period = ended, params.period
  if now >= ends then
    ends = now - now % period + period
    previous, current = ends == ended + period and current or 0, 0
  end
  local used = divide(previous, min(ends - now, period), period - 1, period) + current
  return used, params.capacity - used
end

---@param amount number
---@param params Params
function sliding_counter.charge(amount, params)
  if params.charge_position == 0 or params.charge_position == ends then
    current = current + amount
  elseif params.charge_position == ends - period then
    previous = min(previous + amount, params.ceiling - current)
  end
end

---@param amount number
---@param params Params
function sliding_counter.refund(amount, params)
  if params.charge_position == 0 or params.charge_position == ends then
    current, amount = max(current - amount, 0), max(amount - current, 0)
  end
  if params.charge_position == 0 or params.charge_position == ends - period then
    previous = max(previous - amount, 0)
  end
end

---@return string, number, number
function sliding_counter.close()
  return pack('<I7I7I7', ends, previous, current), ends + period, ended + period
end

return sliding_counter
