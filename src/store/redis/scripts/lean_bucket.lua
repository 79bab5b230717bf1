-- Decides a batch of independent calls on buckets. It does what meters/bucket.lua does.

--include shared/start.lua
--include shared/exact.lua
--include shared/divide.lua
--include shared/expiry.lua
--include shared/write.lua
--include lean/judge.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local MAX_WAIT = 100 * 365 * 86400 * 1e6

--- Decides one check of each step. The checks' keys are `stride` apart, starting at `key`.
---@param first_step integer
---@param last_step integer
---@param key integer
---@param stride integer
---@param period number
---@param capacity number
---@param rate number
---@param slack number
local function decide_checks(first_step, last_step, key, stride, period, capacity, rate, slack)
  for step = first_step, last_step do
    local stored, spent, credit, at, old_rate = found[key], 0, 0, 0, 0
    if not stored then
      found[key] = BLANK
    elseif #stored == #BLANK then
      spent, credit, at, old_rate = unpack_from('<I7I6I7I5', stored)
    end
    local is_sound = spent <= EXACT and credit < period and at <= 2 * EXACT and (old_rate > 0 or spent == 0)
    if (stored and #stored ~= #BLANK) or not is_sound then
      found[key], verdicts[step] = BLANK, UNREADABLE
    else
      local was_full_at = spent > 0 and at + spent * period / old_rate or 0
      if now > at then
        local drained
        drained, credit = divide(now - at, old_rate, credit, period)
        if drained > spent or (drained == spent and credit >= old_rate) then
          credit = 0
        end
        spent, at = drained < spent and spent - drained or 0, now
      end
      local amount = judge(step, spent, capacity - spent + (credit + slack >= period and 1 or 0))
      if amount and (amount > 0 or (rate > old_rate and spent > 0)) then
        spent = amount > 0 and spent + amount or spent
        local wait, quarter = spent * period / rate, period / 4
        local full_at = at + (wait < MAX_WAIT and wait or MAX_WAIT)
        write(keys[key], pack('<I7I6I7I5', spent, credit, at, rate),
          full_at - full_at % quarter + quarter, was_full_at - was_full_at % quarter + quarter)
      end
    end
    key = key + stride
  end
end

--include lean/groups.lua
