-- One moment for the whole script, in microseconds. It comes from the one clock that all replicas
-- share, unless the last argument gives it.

local now = tonumber(ARGV[#ARGV]) or 0
if now == 0 then
  local time = redis.call('TIME')
  now = time[1] * 1e6 + time[2]
end
