-- The Lua version of algorithm.rs, included in Redis's general script. redis.rs describes its arguments.

local STATE, STATE_SIZE, DAY, HOUR = '<ddddddd', 56, 86400 * 1e6, 3600 * 1e6
-- See `SampleKind` in redis.rs.
local OVERLOADED, SERVED, CROWDED = 1, 2, 3

---@class AdaptiveState
---@field fraction number
---@field changed_at number
---@field windows_of_rest number
---@field calls number  This and the rest are sums over the open window.
---@field latency number
---@field fractions number
---@field crowded number
---@field counted_to number  Permits that ran out by then have been counted.

--- The states that this run of the script has loaded or changed, by key number.
---@type table<integer, AdaptiveState>
local states = {}

--- Reads a state. An unreadable value counts as a new state, and the next change overwrites it.
---@param key integer
---@return AdaptiveState
local function read_state(key)
  local stored, numbers = found[key], { 0, 0, 0, 0, 0, 0, 0 }
  if stored and #stored == STATE_SIZE then
    local all = { unpack_from(STATE, stored) }
    if all[1] >= 0 and all[1] < EXACT and all[2] < EXACT and now < all[2] + DAY then
      numbers = all
    end
  end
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

---@param state AdaptiveState
---@param slots number
---@param target number
---@param limit number
---@return number
local function close_window(state, slots, target, limit)
  local wanted = state.fractions * limit * target / max(state.latency, 1)
  if state.latency > target * state.calls then
    slots = max(min(wanted, slots), slots / 2)
  elseif state.windows_of_rest == 0 and state.crowded > 0 then
    slots = min(max(wanted + 1, slots), slots * 1.1 + 1)
  end
  state.windows_of_rest = max(state.windows_of_rest - 1, 0)
  state.calls, state.latency, state.fractions, state.crowded = 0, 0, 0, 0
  return slots
end

--- Updates and returns the limit of the open budget. Its settings and a sample are read from `steps`.
---@param params Params
---@return number
local function adapt(params)
  local key, lowest, target, limit, sample_kind, latency, slots_then
  key, lowest, target, limit, sample_kind, latency, slots_then, position = unpack_from('<Hdddddd', steps, position)
  key = budget_count + key
  local state, ceiling = states[key] or read_state(key), params.capacity
  local expired = assert(params.meter.count_expired)(state.counted_to, HOUR)
  states[key], state.counted_to = state, max(now, state.counted_to)
  local slots = state.fraction > 0 and min(state.fraction * limit, ceiling) or ceiling
  if expired > 0 or sample_kind > 0 then
    local least, troubles = min(lowest, slots), expired + (sample_kind == OVERLOADED and 1 or 0)
    if troubles > 0 then
      slots, state.windows_of_rest = slots - troubles * max(slots / 64, 1), 3
    end
    if sample_kind >= SERVED then
      state.calls, state.latency = state.calls + 1, state.latency + min(latency, 8 * target)
      state.fractions = state.fractions + slots_then / limit
      state.crowded = state.crowded + (sample_kind == CROWDED and 1 or 0)
      if state.calls >= min(max(slots / 2, 8), 128) then
        slots = close_window(state, slots, target, limit)
      end
    end
    slots = min(max(slots, least), ceiling)
    state.fraction, state.changed_at = slots / limit, max(now, state.changed_at)
    local stored = pack(STATE, state.fraction, state.changed_at, state.windows_of_rest,
      state.calls, state.latency, state.fractions, state.crowded)
    call('SET', keys[key], stored, 'EXAT', expiry(state.changed_at + DAY))
  end
  return min(max(floor(slots + 0.5), lowest), ceiling)
end

--- Sets the check's capacity to the adaptive limit, and returns that limit for the reply.
---@param checks Check[]
---@param number integer
---@return string
local function prepare(checks, number)
  local check = checks[number]
  if not look_at(check) then
    position = position + 2 + 6 * 8
    return ''
  end
  -- Other checks may share these parameters, so change a copy.
  check.params = setmetatable({}, { __index = check.params })
  check.params.capacity = adapt(check.params)
  return pack('<d', check.params.capacity)
end

return { prepare = prepare }
