-- Decides a batch of independent calls on fixed windows. It does what meters/fixed_window.lua does.

--include lean/start.lua
--include shared/exact.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0'

while position <= #steps do
  --include lean/group.lua
  for turn = 1 - width, width - 1 do
    --include lean/check.lua
    local boundary, next_boundary = first_own, second_own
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
        local room = capacity - used
        --include lean/judge.lua
        if may_write and amount > 0 then
          local state, expires, was_to_expire = pack('<I7I7', ends, used + amount), ends, ended
          --include lean/write.lua
        end
      end
      key = key + width
    end
  end
end

return pack('<d', now) .. table.concat(found) .. table.concat(verdicts)
