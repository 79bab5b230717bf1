-- Decides a batch of independent calls on buckets. It does what meters/bucket.lua does.

--include lean/start.lua
--include shared/exact.lua
--include shared/divide.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local MAX_WAIT = 100 * 365 * 86400 * 1e6

while position <= #steps do
  --include lean/group.lua
  for turn = 1 - width, width - 1 do
    --include lean/check.lua
    local rate, slack = first_own, second_own
    for step = first_step, last_step do
      local stored, used, credit, at, old_rate = found[key], 0, 0, 0, 0
      if not stored then
        found[key] = BLANK
      elseif #stored == #BLANK then
        used, credit, at, old_rate = unpack_from('<I7I6I7I5', stored)
      end
      local is_sound = used <= EXACT and credit < period and at <= 2 * EXACT and (old_rate > 0 or used == 0)
      if (stored and #stored ~= #BLANK) or not is_sound then
        found[key], verdicts[step] = BLANK, UNREADABLE
      else
        local was_full_at = used > 0 and at + used * period / old_rate or 0
        if now > at then
          local drained
          drained, credit = divide(now - at, old_rate, credit, period)
          if drained > used or (drained == used and credit >= old_rate) then
            credit = 0
          end
          used, at = drained < used and used - drained or 0, now
        end
        local room = capacity - used + (credit + slack >= period and 1 or 0)
        --include lean/judge.lua
        if may_write and (amount > 0 or (rate > old_rate and used > 0)) then
          used = amount > 0 and used + amount or used
          local wait, quarter = used * period / rate, period / 4
          local full_at = at + (wait < MAX_WAIT and wait or MAX_WAIT)
          local state = pack('<I7I6I7I5', used, credit, at, rate)
          local expires = full_at - full_at % quarter + quarter
          local was_to_expire = was_full_at - was_full_at % quarter + quarter
          --include lean/write.lua
        end
      end
      key = key + width
    end
  end
end

return pack('<d', now) .. table.concat(found) .. table.concat(verdicts)
