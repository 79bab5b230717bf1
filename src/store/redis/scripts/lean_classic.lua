-- Decides a batch of independent calls on classic keys, which general/classic_keys.lua explains.

--include shared/start.lua
--include shared/expiry.lua
--include lean/judge.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0'

-- The reply encodes each count as a fixed window's state.
local counts = found
found = {}

--- Decides one check of each step. The checks' keys are `stride` apart, starting at `key`.
---@param first_step integer
---@param last_step integer
---@param key integer
---@param stride integer
---@param capacity number
---@param window_end number
local function decide_checks(first_step, last_step, key, stride, _, capacity, window_end, _)
  local ends = window_end > now and window_end or now + 1
  for step = first_step, last_step do
    local used = tonumber(string.match(counts[key] or '0', '^%-?%d+$'))
    if not used then
      found[key], verdicts[step] = BLANK, UNREADABLE
    else
      used = used < 0 and 0 or used < 1e15 and used or 1e15
      found[key] = pack('<I7I7', ends, used)
      local amount = judge(step, used, capacity - used)
      if amount and amount > 0 then
        call('SET', keys[key], string.format('%d', used + amount), 'EXAT', expiry(ends + 1e7))
      end
    end
    key = key + stride
  end
end

--include lean/groups.lua
