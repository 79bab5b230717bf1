-- A count that starts afresh at each multiple of the period, or boundary of a calendar.

local fixed_window = { blank = string.rep('\0', 14) }
local ends, used, ended = 0, 0, 0

---@param stored string
---@param terms Terms
---@return number? used, number? room
function fixed_window.open(stored, terms)
  ended, used = unpack_from('<I7I7', stored)
  if ended > 2 * EXACT or used > EXACT then
    return nil
  end
  ends = ended
  if now >= ends then
    ends, used = now < terms.edge and terms.edge or terms.next_edge, 0
    if now >= ends then
      ends = now - now % terms.period + terms.period
    end
  end
  return used, terms.capacity - used
end

---@param amount number
---@param terms Terms
function fixed_window.charge(amount, terms)
  if terms.mark == 0 or terms.mark == ends then
    used = used + amount
  end
end

---@param amount number
---@param terms Terms
function fixed_window.refund(amount, terms)
  fixed_window.charge(-min(amount, used), terms)
end

---@return string, number, number
function fixed_window.close()
  return pack('<I7I7', ends, used), ends, ended
end

return fixed_window
