-- One moment for the whole batch, in microseconds, from the one clock that all replicas share.

local time = redis.call('TIME')
---@type number
local now = time[1] * 1e6 + time[2]
