-- Decides a batch of independent calls on classic keys, which general/classic_keys.lua explains.

--include lean/start.lua

local BLANK = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0'

-- The reply encodes each count as a fixed window's state.
local counts = found
found = {}

while position <= #steps do
  --include lean/group.lua
  for turn = 1 - width, width - 1 do
    --include lean/check.lua
    local ends = first_own > now and first_own or now + 1
    for step = first_step, last_step do
      local used = tonumber(string.match(counts[key] or '0', '^%-?%d+$'))
      if not used then
        found[key], verdicts[step] = BLANK, UNREADABLE
      else
        used = used < 0 and 0 or used < 1e15 and used or 1e15
        found[key] = pack('<I7I7', ends, used)
        local room = capacity - used
        --include lean/judge.lua
        if may_write and amount > 0 then
          local state, expires, was_to_expire = string.format('%d', used + amount), ends + 1e7, 0
          --include lean/write.lua
        end
      end
      key = key + width
    end
  end
end

return pack('<d', now) .. table.concat(found) .. table.concat(verdicts)
