-- A count that starts afresh at each multiple of the period.

---@class FixedWindow: Meter
---@field ends number

local fixed_window = { blank = string.rep('\0', 14), room = whole_room }

---@param stored string
---@param period number
---@return FixedWindow?
function fixed_window.open(_, stored, period)
  local ends, used = unpack_from('<I7I7', stored)
  if ends > 2 * EXACT or used > EXACT then
    return nil
  end
  if now >= ends then
    ends, used = now - now % period + period, 0
  end
  return { kind = fixed_window, period = period, used = used, changed = false, ends = ends }
end

---@param window FixedWindow
---@param amount number
function fixed_window.charge(window, amount)
  window.used = window.used + amount
end

---@param window FixedWindow
---@param amount number
function fixed_window.refund(window, amount)
  window.used = max(window.used - amount, 0)
end

---@param window FixedWindow
---@param key string
function fixed_window.save(window, key)
  call('SET', key, pack('<I7I7', window.ends, window.used), 'EXAT', expiry(window.ends))
end
