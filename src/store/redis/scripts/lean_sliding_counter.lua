-- Decides a batch of independent calls on sliding counters. It does what meters/sliding_counter.lua does.

--include lean/start.lua
--include shared/exact.lua
--include shared/divide.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'

while position <= #steps do
  --include lean/group.lua
  for turn = 1 - width, width - 1 do
    --include lean/check.lua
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
        local room = capacity - used
        --include lean/judge.lua
        if may_write and amount > 0 then
          local state = pack('<I7I7I7', ends, previous, current + amount)
          local expires, was_to_expire = ends + period, ended + period
          --include lean/write.lua
        end
      end
      key = key + width
    end
  end
end

return pack('<d', now) .. table.concat(found) .. table.concat(verdicts)
