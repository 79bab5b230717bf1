-- A script of its own: takes the reservation ARGV[1], whose actual cost is ARGV[2] if that is not empty.
-- If it has a shortcut, this also amends its budgets: see store/redis/shortcut.rs.

local record = call('HGET', KEYS[1], ARGV[1])
if not record or end_of(record) <= now then
  return nil
end
local age, contents = max(now - unpack_from(HEADER, record), 0), record:sub(HEADER_SIZE + 1)

---@type string[], (string|false)[]
local keys, found = {}, {}
