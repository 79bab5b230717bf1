-- The Lua version of algorithm.rs, included in Redis's general script. redis.rs describes its arguments.

local LEVEL, LEVEL_SIZE, ERRORS, NO_ERRORS = '<ddddddd', 56, '<dddd', string.rep('\0', 32)
local DAY, HOUR = 86400 * 1e6, 3600 * 1e6
local INSTANT, IGNORED_INSTANTS, INSTANT_WEIGHT, REST, RECOVERY = 1 / 8, 8, 1 / 32, 8, 12
-- See `SampleKind` in redis.rs.
local OVERLOADED, SERVED = 1, 2

---@class AdaptiveState
---@field fraction number  One key holds this and the next six.
---@field changed_at number
---@field rest number
---@field calls number  This and the next three are sums over the open window.
---@field latency number
---@field fractions number
---@field instants number
---@field count number  Another key holds this and the next three, once there has been an error.
---@field step number
---@field held_until number
---@field has_undone number
---@field counted_to number  Permits that ran out by then have been counted.
---@field errors_key integer

--include errors.lua

--- The states that this run of the script has loaded, and those that it has changed, by key number.
---@type table<integer, AdaptiveState>, table<integer, AdaptiveState>
local states, changed_states = {}, {}

--- Reads a state. An unreadable value counts as a new state, and the next change overwrites it.
---@param key integer
---@param errors_key integer
---@return AdaptiveState
local function read_state(key, errors_key)
  local level, errors = found[key], found[errors_key]
  local fraction, changed_at, rest, calls, latency, fractions, instants = -1, 0, 0, 0, 0, 0, 0
  if level and #level == LEVEL_SIZE then
    fraction, changed_at, rest, calls, latency, fractions, instants = unpack_from(LEVEL, level)
  end
  if not (fraction >= 0 and fraction < EXACT and changed_at < EXACT and now < changed_at + DAY) then
    fraction, changed_at, rest, calls, latency, fractions, instants, errors = 0, 0, 0, 0, 0, 0, 0, false
  end
  local count, step, held_until, has_undone = 0, 0, 0, 0
  if errors and #errors == #NO_ERRORS then
    count, step, held_until, has_undone = unpack_from(ERRORS, errors)
  end
  return {
    fraction = fraction,
    changed_at = changed_at,
    rest = rest,
    calls = calls,
    latency = latency,
    fractions = fractions,
    instants = instants,
    count = count,
    step = step,
    held_until = held_until,
    has_undone = has_undone,
    counted_to = changed_at,
    errors_key = errors_key,
  }
end

---@param state AdaptiveState
---@param slots number
---@param is_crowded boolean
---@param ceiling number
---@return number
local function recover(state, slots, is_crowded, ceiling)
  local seconds = max(now - state.changed_at, 0) / 1e6
  if is_crowded then
    state.rest = min(state.rest + seconds, REST)
    return slots
  end
  local rising = max(seconds - state.rest, 0)
  if rising > 0 and state.rest > 0 then
    state.calls, state.latency, state.fractions, state.instants = 0, 0, 0, 0
  end
  state.rest = max(state.rest - seconds, 0)
  return min(slots + ceiling * rising / RECOVERY, ceiling)
end

--- Returns the limit that follows from the window, once its latest call has been added.
---@param state AdaptiveState
---@param slots number
---@param target number
---@param limit number
---@param is_slow boolean  Whether the latest call took longer than the target.
---@param used_then number
---@param used number
---@return number
local function judge_window(state, slots, target, limit, is_slow, used_then, used)
  local others = state.calls - state.instants
  local weight = others + INSTANT_WEIGHT * state.instants
  local size = used_then < 16 and 8 or used_then > 256 and 128 or used_then / 2
  if weight < 8 or (weight < size and state.latency <= size * target) then
    return slots
  end
  local speed = target * (state.calls - min(state.instants, IGNORED_INSTANTS * others)) / max(state.latency, 1)
  if speed < 1 and not is_slow then
    return slots
  end
  local slots_then = state.fractions * limit / weight
  local are_others_quick = others == 0 or state.latency <= target * others
  state.calls, state.latency, state.fractions, state.instants = 0, 0, 0, 0
  if speed < 1 then
    return max(min(slots_then * speed, slots), slots / 2)
  end
  slots_then = min(slots_then, slots)
  local wanted = slots_then * min(speed, 1.1)
  if are_others_quick and 4 * max(used, used_then) >= 3 * slots then
    wanted = min(slots_then * (1 + speed) / 2, 2 * slots_then) + 1
  end
  return allow_rise(state, slots_then, slots, max(wanted, slots))
end

--- Updates and returns the limit of the open budget. Its settings and a sample are read from `steps`.
---@param params Params
---@param open_permits number
---@return number
local function adapt(params, open_permits)
  local key, errors_key, lowest, target, limit, sample_kind, latency, slots_then, used_then
  key, errors_key, lowest, target, limit, sample_kind, latency, slots_then, used_then, position =
    unpack_from('<HHddddddd', steps, position)
  key = budget_count + key
  local state, ceiling = states[key] or read_state(key, budget_count + errors_key), params.capacity
  local expired = assert(params.meter.count_expired)(state.counted_to, HOUR)
  states[key], state.counted_to = state, max(now, state.counted_to)
  local slots = state.fraction > 0 and min(state.fraction * limit, ceiling) or ceiling
  if slots == ceiling and expired == 0 and sample_kind == 0 then
    return ceiling
  end
  local least, used = min(lowest, slots), open_permits + expired
  slots = recover(state, slots, 4 * used >= 3 * max(slots, lowest), ceiling)
  if slots >= ceiling then
    state.step, state.held_until, state.has_undone = 0, 0, 0
  end
  local slots_before = slots
  if expired > 0 then
    slots = add_errors(state, expired, used, slots, slots)
  end
  if sample_kind == OVERLOADED then
    slots = add_errors(state, 1, used_then, slots_then, slots)
  elseif sample_kind == SERVED then
    local is_instant = latency <= INSTANT * target
    state.count = max(state.count - TOLERANCE, 0)
    state.calls, state.latency = state.calls + 1, state.latency + min(latency, 8 * target)
    state.instants = state.instants + (is_instant and 1 or 0)
    state.fractions = state.fractions + slots_then / limit * (is_instant and INSTANT_WEIGHT or 1)
    slots = judge_window(state, slots, target, limit, latency > target, used_then, used)
  end
  if slots < slots_before then
    state.rest = REST
  end
  slots = min(max(slots, least), ceiling)
  state.fraction, state.changed_at, changed_states[key] = slots / limit, max(now, state.changed_at), state
  return min(max(floor(slots + 0.5), lowest), ceiling)
end

--- Sets the check's capacity to the adaptive limit, and returns that limit for the reply.
---@param checks Check[]
---@param number integer
---@return string
local function prepare(checks, number)
  local check = checks[number]
  local used = look_at(check)
  if not used then
    position = position + 2 * 2 + 7 * 8
    return ''
  end
  local limit = adapt(check.params, used)
  if limit < check.params.capacity then
    -- Other checks may share these parameters, so change a copy.
    check.params = setmetatable({ capacity = limit }, { __index = check.params })
  end
  return pack('<d', limit)
end

local function finish()
  for key, state in pairs(changed_states) do
    local expires = expiry(state.changed_at + DAY)
    local level = pack(LEVEL, state.fraction, state.changed_at, state.rest,
      state.calls, state.latency, state.fractions, state.instants)
    call('SET', keys[key], level, 'EXAT', expires)
    local errors = pack(ERRORS, state.count, state.step, state.held_until, state.has_undone)
    if errors ~= (found[state.errors_key] or NO_ERRORS) then
      call('SET', keys[state.errors_key], errors, 'EXAT', expires)
    end
  end
end

return { prepare = prepare, finish = finish }
