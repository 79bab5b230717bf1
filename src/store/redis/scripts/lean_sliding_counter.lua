-- Decides a batch of independent calls on sliding counters. It does what meters/sliding_counter.lua does.

--include shared/start.lua
--include shared/exact.lua
--include shared/divide.lua
--include shared/expiry.lua
--include shared/write.lua
--include lean/judge.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'

--- Decides one check of each step. The checks' keys are `stride` apart, starting at `key`.
---@param first_step integer
---@param last_step integer
---@param key integer
---@param stride integer
---@param period number
---@param capacity number
local function decide_checks(first_step, last_step, key, stride, period, capacity, _, _)
  for step = first_step, last_step do
    local stored, ended, previous, current = found[key], 0, 0, 0
    if not stored then
      found[key] = BLANK
    elseif #stored == #BLANK then
      ended, previous, current = unpack_from('<I7I7I7', stored)
    end
    if (stored and #stored ~= #BLANK) or ended > 2 * EXACT or previous + current > EXACT then
      found[key], verdicts[step] = BLANK, UNREADABLE
    else
      local ends = ended
      if now >= ends then
        ends = now - now % period + period
        previous, current = ends == ended + period and current or 0, 0
      end
      local used = divide(previous, ends - now < period and ends - now or period, period - 1, period) + current
      local amount = judge(step, used, capacity - used)
      if amount and amount > 0 then
        write(keys[key], pack('<I7I7I7', ends, previous, current + amount), ends + period, ended + period)
      end
    end
    key = key + stride
  end
end

--include lean/groups.lua
