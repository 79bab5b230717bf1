-- The fixed-window meter: a count that restarts at each multiple of the period, or at each calendar boundary.

local fixed_window = { blank = string.rep('\0', 14) }
local ends, used, ended = 0, 0, 0

---@param stored string
---@param params Params
---@return number? used, number? room
function fixed_window.open(stored, params)
  ended, used = unpack_from('<I7I7', stored)
  if ended > 2 * EXACT or used > EXACT then
    return nil
  end
  ends = ended
  if now >= ends then
    ends, used = now < params.boundary and params.boundary or params.next_boundary, 0
    if now >= ends then
      ends = now - now % params.period + params.period
    end
  end
  return used, params.capacity - used
end

---@param amount number
---@param params Params
function fixed_window.charge(amount, params)
  if params.charge_position == 0 or params.charge_position == ends then
    used = used + amount
  end
end

---@param amount number
---@param params Params
function fixed_window.refund(amount, params)
  fixed_window.charge(-min(amount, used), params)
end

---@return string, number, number
function fixed_window.close()
  return pack('<I7I7', ends, used), ends, ended
end

return fixed_window
