-- A script of its own: opens or renews one reservation.

local key, verb, id = KEYS[1], ARGV[1], ARGV[2]

---@param hold number
---@param contents string
local function write(hold, contents)
  redis.call('HSET', key, id, struct.pack(HEADER, now, hold) .. contents)
  keep_for(key, hold)
end

--- Drops those of a sample that have expired and, if it is overfull, the one that ends first.
---@param sample string[]
---@param capacity number
---@return integer evicted
local function make_room(sample, capacity)
  local first, first_end = nil, math.huge
  for i = 1, #sample, 2 do
    local ends = end_of(sample[i + 1])
    if ends <= now then
      redis.call('HDEL', key, sample[i])
    elseif ends < first_end then
      first, first_end = sample[i], ends
    end
  end
  if first and redis.call('HLEN', key) > capacity then
    return redis.call('HDEL', key, first)
  end
  return 0
end

-- The write comes before any removal: in a Cluster slot that is moving, an emptied key is out of reach.
if verb == 'open' then
  local sample = redis.call('HRANDFIELD', key, 3, 'WITHVALUES')
  write(ARGV[3] + 0, ARGV[4])
  return make_room(sample, ARGV[5] + 0)
end

local stored = redis.call('HGET', key, id)
if not stored or end_of(stored) <= now then
  return nil
end
local since, hold = struct.unpack(HEADER, stored)
local contents = stored:sub(HEADER_SIZE + 1)
-- A write that takes no memory, after which a full Redis allows the others.
redis.call('HDEL', key, '')
write(hold, contents)
return { math.max(now - since, 0), contents }
