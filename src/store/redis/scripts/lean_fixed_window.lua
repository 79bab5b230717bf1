-- Decides a batch of independent calls on fixed windows. It does what meters/fixed_window.lua does.

--include shared/start.lua
--include shared/exact.lua
--include shared/expiry.lua
--include shared/write.lua
--include lean/judge.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0'

--- Decides one check of each step. The checks' keys are `stride` apart, starting at `key`.
---@param first_step integer
---@param last_step integer
---@param key integer
---@param stride integer
---@param period number
---@param capacity number
---@param boundary number
---@param next_boundary number
local function decide_checks(first_step, last_step, key, stride, period, capacity, boundary, next_boundary)
  for step = first_step, last_step do
    local stored, ended, used = found[key], 0, 0
    if not stored then
      found[key] = BLANK
    elseif #stored == #BLANK then
      ended, used = unpack_from('<I7I7', stored)
    end
    if (stored and #stored ~= #BLANK) or ended > 2 * EXACT or used > EXACT then
      found[key], verdicts[step] = BLANK, UNREADABLE
    else
      local ends = ended
      if now >= ends then
        ends, used = now < boundary and boundary or next_boundary, 0
        if now >= ends then
          ends = now - now % period + period
        end
      end
      local amount = judge(step, used, capacity - used)
      if amount and amount > 0 then
        write(keys[key], pack('<I7I7', ends, used + amount), ends, ended)
      end
    end
    key = key + stride
  end
end

--include lean/groups.lua
