-- Notes that the replica ARGV[1] is alive, and counts those that are.

--include shared/clock.lua

local second = math.floor(now / 1e6)
-- A write that takes no memory, after which a full Redis allows the others.
redis.call('ZREM', KEYS[1], '')
redis.call('ZADD', KEYS[1], second, ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', second - 5)
redis.call('EXPIRE', KEYS[1], 5)
return redis.call('ZCARD', KEYS[1])
