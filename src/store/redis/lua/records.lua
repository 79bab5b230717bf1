-- Each partition's open reservations are in one hash, so that they can be counted. A value is the
-- moment it was opened or renewed, its hold, and then its contents.

local HEADER, HEADER_SIZE = '<I7I7', 14

---@param stored string
---@return number
local function end_of(stored)
  local since, hold = struct.unpack(HEADER, stored)
  return since + hold
end

---@param hash string
---@param hold number
local function keep_for(hash, hold)
  local seconds = math.ceil(hold / 1e6) + 1
  if redis.call('TTL', hash) <= seconds then
    redis.call('EXPIRE', hash, seconds + 1)
  end
end
