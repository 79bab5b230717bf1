-- The Lua version of memory.rs and store.rs, included in Redis's general script. redis.rs describes its arguments.

local NO_PAUSE = string.rep('\0', 7)

--- Extends the pause as the check asks, and bars the check while it lasts. Returns its end for the reply.
---@param checks Check[]
---@param number integer
---@return string
local function prepare(checks, number)
  local key, asked
  key, asked, position = unpack_from('<HI7', steps, position)
  key = budget_count + key
  local stored = found[key]
  -- An unreadable value counts as no pause, and the next pause overwrites it.
  if not stored or #stored ~= #NO_PAUSE or unpack_from('<I7', stored) > EXACT then
    stored = NO_PAUSE
  end
  if asked > now and asked > unpack_from('<I7', stored) then
    stored = pack('<I7', asked)
    found[key] = stored
    call('SET', keys[key], stored, 'EXAT', expiry(asked))
  end
  checks[number].is_barred = asked == 0 and now < unpack_from('<I7', stored)
  return stored
end

return { prepare = prepare }
