-- A script of its own: sets or removes one override, and notes the change for replicas to follow.
-- store/redis/overrides.rs describes the hash. Returns whether it was there, or -1 if there is no room.

local key, field, value, expected = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local capacity, log_size, new_epoch = ARGV[4] + 0, ARGV[5] + 0, ARGV[6]

local before = redis.call('HGET', key, field)
if (value == '' and not before) or (expected ~= '' and (before or ''):sub(1, #expected) ~= expected) then
  return 0
end
if value == '' then
  redis.call('HDEL', key, field)
  redis.call('HINCRBY', key, 'count', -1)
else
  if not before then
    if tonumber(redis.call('HGET', key, 'count') or 0) >= capacity then
      return -1
    end
    redis.call('HINCRBY', key, 'count', 1)
  end
  redis.call('HSET', key, field, value)
end
redis.call('HSETNX', key, 'epoch', new_epoch)
redis.call('HSET', key, redis.call('HINCRBY', key, 'version', 1) % log_size, field)
return before and 1 or 0
