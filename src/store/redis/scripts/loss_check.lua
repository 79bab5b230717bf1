-- Writes the time, in milliseconds, for the replica ARGV[1]. Returns that replica's previous timestamp (or 0) and the
-- new one. replicas/loss.rs uses them to detect lost data.

--include shared/clock.lua

local key, replica = KEYS[1], ARGV[1]
-- Timestamps are kept for longer than any outage that a replica is likely to survive.
local KEPT_SECONDS, MAX_REPLICAS = 30 * 86400, 10000

-- A write that takes no memory, after which a full Redis allows the others.
redis.call('ZREM', key, '')
local before = tonumber(redis.call('ZSCORE', key, replica)) or 0
local beat = math.max(math.floor(now / 1000), before + 1)
redis.call('ZADD', key, beat, replica)
redis.call('EXPIRE', key, KEPT_SECONDS)
redis.call('ZREMRANGEBYRANK', key, 0, -MAX_REPLICAS - 1)
return { before, beat }
