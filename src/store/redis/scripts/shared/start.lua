-- The start of every decision script. It reads the time once, and each key once. batch/command.rs
-- describes the header.

local call, pack, unpack_from = redis.call, struct.pack, struct.unpack

--- The verdicts, encoded as in the reply.
local ADMITTED, DENIED, UNREADABLE = '\1\0', '\0\0', '\255\255'

local keys, steps = KEYS, ARGV[1]
local now, has_routing_key, first_undeclared_key, position = unpack_from('<dBB', steps)
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end
if has_routing_key == 1 then
  table.remove(keys, 1)
end

--- Each key's value, or false. Only 4096 keys are read at once, because Lua's stack limits a command's arguments.
---@type (string|false)[]
local found = call('MGET', unpack(keys, 1, #keys < 4096 and #keys or 4096))
for key = #found + 1, #keys do
  found[key] = call('MGET', keys[key])[1]
end

-- A script that uses several slots of a Cluster node can declare only its first key. The node refuses a
-- key whose slot it has lost or is moving. That happens here, before any write, so the calls can be sent
-- again one slot at a time.
if first_undeclared_key > 0 then
  local try = redis.pcall
  for argument = first_undeclared_key, #ARGV do
    local number, key = #keys + 1, ARGV[argument]
    local stored = try('MGET', key)[1]
    if stored == nil then
      return 0 -- `REFUSED` in batch/encoding.rs
    end
    keys[number], found[number] = key, stored
  end
end

--- The verdict of each step.
---@type string[]
local verdicts = {}
