-- The Lua version of algorithm/errors.rs, included in redis.lua.

local TOLERANCE, THRESHOLD, FIRST_STEP, HOLD = 0.1, 8, 1 / 32, 5e6

---@param state AdaptiveState
---@param errors number
---@param used number
---@param slots_then number
---@param slots number
---@return number
local function add_errors(state, errors, used, slots_then, slots)
  if slots_then >= 2 * slots or (state.has_undone == 1 and slots_then > slots + 1) then
    return slots
  end
  state.count = max(state.count + errors * (min((used - 1) / slots_then, 1) - TOLERANCE), 0)
  local excess = state.count - max(THRESHOLD, TOLERANCE * slots)
  if excess < 0 then
    return slots
  end
  local first, has_undone = max(FIRST_STEP * slots, 1), state.step > 0
  local fall = min(max(state.step, -2 * state.step, first, excess / 2), slots - max(slots_then, slots) / 2)
  state.count, state.held_until = 0, fall <= 2 * first and now + HOLD or now
  state.step, state.has_undone = has_undone and -first / 2 or -fall, has_undone and 1 or 0
  return slots - fall
end

---@param state AdaptiveState
---@param slots_then number
---@param slots number
---@param wanted number
---@return number
local function allow_rise(state, slots_then, slots, wanted)
  if state.step == 0 then
    return wanted
  elseif state.count > 1 or slots_then + 0.5 < slots then
    return slots
  end
  local first = max(FIRST_STEP * slots, 1) / 2
  if now < state.held_until then
    state.step = first / 3
    return slots
  end
  local rise = max(3 * state.step, first)
  state.step = rise < slots and rise or 0
  return min(wanted, slots + rise)
end
