-- Shuts a budget's owner out after it has been denied: the twin of algorithm/block.rs.

local NO_BLOCK = string.rep('\0', 15)

--- By key, as the script has left them so far.
---@type table<integer, string>
local blocks = {}

--- What cannot be read stands for no block, and the next offence replaces it.
---@param key integer
---@return number ends, number forgiven_at, integer offences
local function read_block(key)
  local stored = found[key]
  if not stored or #stored ~= #NO_BLOCK or max(unpack_from('<I7I7', stored)) > 2 * EXACT then
    stored, found[key] = NO_BLOCK, NO_BLOCK
  end
  return unpack_from('<I7I7B', blocks[key] or stored)
end

---@param key integer
---@param schedule string  `forgive`, and then each span.
local function offend(key, schedule)
  local ends, forgiven_at, offences = read_block(key)
  if now < ends then
    return
  end
  local spans = #schedule / 7 - 1
  offences = min((now < forgiven_at and offences or 0) + 1, spans)
  ends = now + unpack_from('<I7', schedule, 7 * offences + 1)
  forgiven_at = now + (spans > 1 and unpack_from('<I7', schedule) or 0)
  blocks[key] = pack('<I7I7B', ends, forgiven_at, offences)
  call('SET', keys[key], blocks[key], 'EXAT', expiry(max(ends, forgiven_at)))
end

--- Decides a call whose guards come next in the steps: see store/redis/blocks.rs.
---@param parts Part[]
---@param count integer
---@param vetoed boolean
---@return string
local function decide_guarded(parts, count, vetoed)
  local block_keys, schedules = {}, {}
  for i = 1, count do
    block_keys[i], schedules[i], position = unpack_from('<HHc0', steps, position)
    parts[i].is_blocked = block_keys[i] > 0 and now < read_block(block_keys[i])
  end
  local verdict = decide_call(parts, count, vetoed)
  for i = 1, count do
    if verdict ~= UNREADABLE and not parts[i].fits and schedules[i] ~= '' then
      offend(block_keys[i], schedules[i])
    end
    parts[i].is_blocked = nil
  end
  return verdict
end
