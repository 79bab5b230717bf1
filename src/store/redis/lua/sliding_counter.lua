-- Two windows' counts, the earlier weighted by how much of it the trailing period still covers.

---@class SlidingCounter: Meter
---@field ends number
---@field previous number
---@field current number

local sliding_counter = { blank = string.rep('\0', 21), room = whole_room }

---@param counter SlidingCounter
---@return SlidingCounter
local function weigh(counter)
  local period = counter.period
  local covered = min(counter.ends - now, period)
  counter.used = divide(counter.previous, covered, period - 1, period) + counter.current
  return counter
end

---@param stored string
---@param period number
---@return SlidingCounter?
function sliding_counter.open(_, stored, period)
  local ends, previous, current = unpack_from('<I7I7I7', stored)
  if ends > 2 * EXACT or previous + current > EXACT then
    return nil
  end
  if now >= ends then
    local next_end = now - now % period + period
    ends, previous, current = next_end, next_end == ends + period and current or 0, 0
  end
  return weigh({
    kind = sliding_counter, period = period, used = 0, changed = false,
    ends = ends, previous = previous, current = current,
  })
end

---@param counter SlidingCounter
---@param amount number
function sliding_counter.charge(counter, amount)
  counter.current, counter.used = counter.current + amount, counter.used + amount
end

---@param counter SlidingCounter
---@param amount number
function sliding_counter.refund(counter, amount)
  local from_current = min(amount, counter.current)
  counter.current = counter.current - from_current
  counter.previous = max(counter.previous - (amount - from_current), 0)
  weigh(counter)
end

---@param counter SlidingCounter
---@param key string
function sliding_counter.save(counter, key)
  local stored = pack('<I7I7I7', counter.ends, counter.previous, counter.current)
  call('SET', key, stored, 'EXAT', expiry(counter.ends + counter.period))
end
