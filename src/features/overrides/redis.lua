-- Changes overrides, and logs each change for replicas to follow. redis.rs describes the hash.

local key, verb = KEYS[1], ARGV[1]
local capacity, log_size, new_epoch = ARGV[2] + 0, ARGV[3] + 0, ARGV[4]

--- Sets an override, or removes it if `value` is empty. Returns 1 if it existed, 0 if not, or -1 if there is no room.
---@param field string
---@param value string
---@param was_there boolean
---@return integer
local function put(field, value, was_there)
  if value == '' then
    redis.call('HDEL', key, field)
    redis.call('HINCRBY', key, 'count', -1)
  else
    if not was_there then
      if tonumber(redis.call('HGET', key, 'count') or 0) >= capacity then
        return -1
      end
      redis.call('HINCRBY', key, 'count', 1)
    end
    redis.call('HSET', key, field, value)
  end
  redis.call('HSETNX', key, 'epoch', new_epoch)
  redis.call('HSET', key, redis.call('HINCRBY', key, 'version', 1) % log_size, field)
  return was_there and 1 or 0
end

-- A full Redis checks only a script's first write, so start with one that needs no memory.
redis.call('HDEL', key, '')

if verb == 'edit' then
  local field, value, expected = ARGV[5], ARGV[6], ARGV[7]
  local before = redis.call('HGET', key, field)
  if (value == '' and not before) or (expected ~= '' and (before or ''):sub(1, #expected) ~= expected) then
    return 0
  end
  return put(field, value, before ~= false)
end

-- Sets an override only if the stored one starts with `expected` or, if that is empty, if there is none. Returns 2
-- otherwise.
if verb == 'set if' then
  local field, value, expected = ARGV[5], ARGV[6], ARGV[7]
  local before = redis.call('HGET', key, field)
  if (expected == '' and before) or (before or ''):sub(1, #expected) ~= expected then
    return 2
  end
  return put(field, value, before ~= false)
end

-- The remaining verb is 'restore'. Once one replica has restored a lost epoch, another would only undo later removals,
-- unless it had seen a later version of that epoch.
local done, version, is_last = ARGV[5], ARGV[6], ARGV[7] == '1'
if (tonumber(redis.call('HGET', key, done)) or -1) >= version + 0 then
  return 0
end
for i = 8, #ARGV - 1, 2 do
  if redis.call('HEXISTS', key, ARGV[i]) == 0 then
    put(ARGV[i], ARGV[i + 1], false)
  end
end
if is_last then
  redis.call('HSET', key, done, version)
end
return 1
