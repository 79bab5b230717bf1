-- Takes the records out of what was found. store/redis/records.rs describes what goes in and what comes out.

local CONFLICT, NOT_CHARGED, SHORTEST_RECORD = '\254\255', string.rep('\0', 16), 18

local record_steps = ARGV[4]
local budget_keys, keys_before_levels, keys_before_records, record_position = unpack_from('<HHH', record_steps)

--- By their numbers among the records' keys, as the script has left them so far. A missing one is
--- empty, or '?' if Redis is full.
---@type string[]
local records = {}
for key = keys_before_records + 1, #keys do
  records[key - keys_before_records], found[key] = found[key] or '', ''
end
