-- Resets a budget, and records the time of the reset. The last two keys are those of the budget and of the record. A
-- key before them is only the routing key for a proxy.

--include shared/clock.lua

local version, life = ARGV[1] + 0, ARGV[2] + 0
local record = struct.pack('<I7I7I4', version, now, 0)

-- The removal comes first, because a full Redis allows any write after it.
redis.call('UNLINK', KEYS[#KEYS - 1])
redis.call('SET', KEYS[#KEYS], record, 'EX', string.format('%d', math.ceil(life / 1e6)))
