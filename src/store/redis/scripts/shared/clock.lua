-- Sets `now`, in microseconds, for the whole script. It is read from Redis's clock, which all replicas share, unless
-- the last argument is a time other than 0.

local now = tonumber(ARGV[#ARGV]) or 0
if now == 0 then
  local time = redis.call('TIME')
  now = time[1] * 1e6 + time[2]
end
