-- The Lua version of algorithm.rs and store.rs, included in Redis's general script. redis.rs describes its arguments.

local NO_BLOCK = string.rep('\0', 15)

--- The keys and the schedules of the checks that can offend, in the call being decided.
---@type table<Check, integer>, table<Check, string>
local key_of, schedule_of = {}, {}

--- Returns a stored block. An unreadable value counts as no block, and the next offence overwrites it.
---@param key integer
---@return string
local function stored_block(key)
  local stored = found[key]
  if not stored or #stored ~= #NO_BLOCK or max(unpack_from('<I7I7', stored)) > 2 * EXACT then
    return NO_BLOCK
  end
  return stored
end

--- Begins a block if the check does not fit and none is in force.
---@param check Check
local function offend(check)
  if check.fits then
    return
  end
  local key, schedule = key_of[check], schedule_of[check]
  local ends, forgiven_at, offences = unpack_from('<I7I7B', stored_block(key))
  if now < ends then
    return
  end
  local spans = #schedule / 7 - 1
  offences = min((now < forgiven_at and offences or 0) + 1, spans)
  ends = now + unpack_from('<I7', schedule, 7 * offences + 1)
  forgiven_at = now + (spans > 1 and unpack_from('<I7', schedule) or 0)
  found[key] = pack('<I7I7B', ends, forgiven_at, offences)
  call('SET', keys[key], found[key], 'EXAT', expiry(max(ends, forgiven_at)))
end

--- Bars the check if its block is in force, and returns the stored block for the reply.
---@param checks Check[]
---@param number integer
---@return string
local function prepare(checks, number)
  local check = checks[number]
  local key, schedule
  key, schedule, position = unpack_from('<HHc0', steps, position)
  local stored = stored_block(budget_count + key)
  check.is_barred = stored ~= NO_BLOCK and now < unpack_from('<I7', stored)
  if schedule ~= '' then
    key_of[check], schedule_of[check], check.on_decided = budget_count + key, schedule, offend
  end
  return stored
end

return { prepare = prepare }
