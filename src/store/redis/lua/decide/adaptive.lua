-- Moves a concurrency limit: the twin of algorithm/adaptive.rs, which explains it.

local LEVEL, LEVEL_SIZE, DAY, HOUR = '<ddddddd', 56, 86400 * 1e6, 3600 * 1e6
-- See `Ending` in store/redis/layout.rs.
local OVERLOADED, SERVED, CROWDED = 1, 2, 3

---@class Level
---@field fraction number
---@field changed_at number
---@field windows_of_rest number
---@field calls number  This and the rest are sums over the open window.
---@field latency number
---@field fractions number
---@field crowded number
---@field counted_to number  Permits that ran out by then have been counted.

--- By key, as the script has left them so far.
---@type table<integer, Level>
local levels = {}

--- What cannot be read stands for an untouched level, and the next change replaces it.
---@param key integer
---@return Level
local function read_level(key)
  local stored, numbers = found[key], { 0, 0, 0, 0, 0, 0, 0 }
  if stored and #stored == LEVEL_SIZE then
    local all = { unpack_from(LEVEL, stored) }
    if all[1] >= 0 and all[1] < EXACT and all[2] < EXACT and now < all[2] + DAY then
      numbers = all
    end
  end
  -- The reply gives the limit in its place.
  found[key] = ''
  local fraction, changed_at, windows_of_rest, calls, latency, fractions, crowded = unpack(numbers)
  return {
    fraction = fraction,
    changed_at = changed_at,
    windows_of_rest = windows_of_rest,
    calls = calls,
    latency = latency,
    fractions = fractions,
    crowded = crowded,
    counted_to = changed_at,
  }
end

---@param level Level
---@param slots number
---@param target number
---@param limit number
---@return number
local function close_window(level, slots, target, limit)
  local wanted = level.fractions * limit * target / max(level.latency, 1)
  if level.latency > target * level.calls then
    slots = max(min(wanted, slots), slots / 2)
  elseif level.windows_of_rest == 0 and level.crowded > 0 then
    slots = min(max(wanted + 1, slots), slots * 1.1 + 1)
  end
  level.windows_of_rest = max(level.windows_of_rest - 1, 0)
  level.calls, level.latency, level.fractions, level.crowded = 0, 0, 0, 0
  return slots
end

--- Gives the limit of the budget in hand. Its settings and a sample come next in the steps.
---@param key integer
---@param terms Terms
---@return number
local function adapt(key, terms)
  local lowest, target, limit, ending, latency, slots_then
  lowest, target, limit, ending, latency, slots_then, position = unpack_from('<dddddd', steps, position)
  local level, ceiling = levels[key] or read_level(key), terms.capacity
  local lapsed = assert(terms.kind.count_lapsed)(level.counted_to, HOUR)
  levels[key], level.counted_to = level, max(now, level.counted_to)
  local slots = level.fraction > 0 and min(level.fraction * limit, ceiling) or ceiling
  if lapsed > 0 or ending > 0 then
    local least, troubles = min(lowest, slots), lapsed + (ending == OVERLOADED and 1 or 0)
    if troubles > 0 then
      slots, level.windows_of_rest = slots - troubles * max(slots / 64, 1), 3
    end
    if ending >= SERVED then
      level.calls, level.latency = level.calls + 1, level.latency + min(latency, 8 * target)
      level.fractions = level.fractions + slots_then / limit
      level.crowded = level.crowded + (ending == CROWDED and 1 or 0)
      if level.calls >= min(max(slots / 2, 8), 128) then
        slots = close_window(level, slots, target, limit)
      end
    end
    slots = min(max(slots, least), ceiling)
    level.fraction, level.changed_at = slots / limit, max(now, level.changed_at)
    local stored = pack(LEVEL, level.fraction, level.changed_at, level.windows_of_rest,
      level.calls, level.latency, level.fractions, level.crowded)
    call('SET', keys[key], stored, 'EXAT', expiry(level.changed_at + DAY))
  end
  return min(max(floor(slots + 0.5), lowest), ceiling)
end
