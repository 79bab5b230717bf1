-- Makes a budget full again, and records when. The last two keys are the budget's
-- and that record's. One before them is only for a proxy to route the script by.

--include shared/clock.lua

local version, life = ARGV[1] + 0, ARGV[2] + 0
local record = struct.pack('<I7I7I4', version, now, 0)

-- The removal comes first, because a full Redis allows any write after it.
redis.call('UNLINK', KEYS[#KEYS - 1])
redis.call('SET', KEYS[#KEYS], record, 'EX', string.format('%d', math.ceil(life / 1e6)))
