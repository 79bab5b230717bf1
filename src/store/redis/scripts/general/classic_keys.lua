-- A classic key is one window of a fixed-window budget, shared with envoyproxy/ratelimit. It holds a
-- decimal count. The window is in its name, so it stores no end and never rolls over.

---@type table<string, boolean>
local is_classic = {}
for at = 1, #ARGV[3], 10 do
  local budget, ends = unpack_from('<Hd', ARGV[3], at)
  local count = tonumber(string.match(found[budget] or '0', '^%-?%d+$'))
  found[budget] = count and pack('<I7I7', max(ends, now + 1), max(min(count, 1e15), 0)) or '?'
  is_classic[keys[budget]] = true
end

local write_own = write
write = function(key, stored, ends, ended)
  if is_classic[key] then
    -- The key expires ten seconds after its window, for programs whose clocks are behind.
    call('SET', key, string.format('%d', (unpack_from('<I7', stored, 8))), 'EXAT', expiry(ends + 1e7))
  else
    write_own(key, stored, ends, ended)
  end
end
