-- Compares and writes the records of any call. This is the Lua version of store/call/records.rs. batch/records.rs
-- describes the arguments and the reply.

local CONFLICT, NOT_CHARGED, SHORTEST_RECORD = '\254\255', string.rep('\0', 16), 18

local record_steps, record_position = ARGV[4], 1

--- Each record's current value, by its number among the record keys. A missing record is '', or '?' if Redis is full.
---@type string[]
local records = {}
for key = keys_before_records + 1, #keys do
  records[key - keys_before_records] = found[key] or ''
end

---@type boolean?
local has_spare_memory

--- Whether a record may be written. Records may take a full Redis a little past `maxmemory`, since otherwise a call
--- with a record could not charge an existing budget.
---@param number integer
---@return boolean
local function has_room_for(number)
  if records[number] ~= '?' then
    return true
  elseif has_spare_memory == nil then
    local info = redis.pcall('INFO', 'memory')
    local text = type(info) == 'string' and info or ''
    local used, most = tonumber(text:match('used_memory:(%d+)')), tonumber(text:match('\nmaxmemory:(%d+)'))
    has_spare_memory = used ~= nil and most ~= nil and used < most + max(most / 10, 2 ^ 24)
  end
  return has_spare_memory
end

--- Compares the next call's records. If there is a conflict or no room, skips them and returns the call's verdict.
---@return string? refusal, integer writes
local function compare_records()
  local count, writes, length, start = unpack_from('<HHI4', record_steps, record_position)
  local position_now, is_as_expected = start, true
  for _ = 1, count do
    local number, version
    number, version, position_now = unpack_from('<HI7', record_steps, position_now)
    local stored = records[number]
    if #stored >= SHORTEST_RECORD then
      is_as_expected = is_as_expected and unpack_from('<I7', stored) == version
    else
      is_as_expected = is_as_expected and version == 0 and (stored == '' or stored == '?')
    end
  end
  if is_as_expected then
    local needs_room = writes > 0 and not has_room_for((unpack_from('<H', record_steps, position_now)))
    record_position = needs_room and start + length or position_now
    return needs_room and UNREADABLE or nil, writes
  end
  local all = { CONFLICT }
  for i = 1, count do
    local stored = records[unpack_from('<H', record_steps, start + (i - 1) * 9)]
    stored = stored == '?' and '' or stored
    all[i + 1] = pack('<I4', #stored) .. stored
  end
  record_position = start + length
  return table.concat(all), 0
end

--- How long a check that was charged waits in its leaky bucket. The bucket also holds the call's later charges by now.
---@param check Check
---@param first integer  The position in `record_steps` of the check's receipt.
---@param last integer  That of the record's last receipt.
---@return number
local function wait_of(check, first, last)
  local params = check.params
  open(check.budget, params, false)
  local ahead, credit = unpack_from('<I7I6', (params.meter.close()))
  for at = first, last, 3 do
    local other = checks[unpack_from('<H', record_steps, at)]
    if other.budget == check.budget and other.is_charged then
      ahead = ahead - other.params.cost
    end
  end
  return min(math.ceil(max(ahead * params.period - credit, 0) / params.rate), 2 ^ 52)
end

---@param check Check
---@param source integer
---@param at integer  The position in `record_steps` of this receipt.
---@param last integer  That of the record's last receipt.
---@return string
local function receipt(check, source, at, last)
  local params, charge_position, used, limit = check.params, 0, 0, 0
  local meter = params.meter --[[@as Meter]]
  if not check.is_charged or params.is_not_due then
    return NOT_CHARGED
  elseif source == RECEIPT_OF_WINDOW then
    open(check.budget, params, false)
    charge_position = unpack_from('<I7', (meter.close()))
  elseif source == RECEIPT_OF_ENTRY then
    open(check.budget, params, false)
    charge_position = meter.falls_to(0)
  elseif source == RECEIPT_OF_PRICE then
    charge_position = params.price or 0
  elseif source == RECEIPT_OF_ADAPTIVE then
    used, limit = assert(open(check.budget, params, false)), params.capacity
  elseif source == RECEIPT_OF_WAIT then
    charge_position = wait_of(check, at, last)
  end
  return pack('<BI7I4I4', 1, charge_position, used, limit)
end

--- The receipts of the record being written. The table is reused for every record.
---@type string[]
local receipts = {}

--- Writes the next call's records, or skips them if the call was not admitted.
---@param writes integer
---@param is_admitted boolean
local function write_records(writes, is_admitted)
  for _ = 1, writes do
    local number, version, life, contents, count, at = unpack_from('<HI7I7I4c0H', record_steps, record_position)
    local key = keys[keys_before_records + number]
    record_position = at + 3 * count
    if is_admitted and version == 0 then
      records[number] = ''
      call('UNLINK', key)
    elseif is_admitted then
      for i = 1, count do
        local own = at + 3 * (i - 1)
        local check, source = unpack_from('<HB', record_steps, own)
        receipts[i] = receipt(checks[check], source, own, record_position - 3)
      end
      local all_receipts = count == 1 and receipts[1] or table.concat(receipts, '', 1, count)
      records[number] = pack('<I7I7I4', version, now, count) .. all_receipts .. contents
      call('SET', key, records[number], 'EXAT', expiry(now + life))
    end
  end
end

--- The positions in `steps` of the calls that were skipped.
---@type integer[]
local undecided = {}

--- Decides the next call, which takes `length` bytes of `steps`, if its records have the expected versions.
---@param placeholder integer  The budget of the call's placeholder item, or 0 if it has none.
---@param length integer
---@return string
function decide_recorded(placeholder, length)
  local verdict, writes = compare_records()
  if verdict then
    undecided[#undecided + 1], position = position, position + length
    return verdict
  end
  -- A placeholder is never written, so it needs no room in a full Redis.
  if found[placeholder] == '?' then
    found[placeholder] = false
  end
  local kind, vetoed, entries, count
  kind, vetoed, entries, count, position = unpack_from('<HHHH', steps, position)
  if kind == PLAIN and admit_plain(count) then
    read_checks(count)
    for i = 1, count do
      checks[i].is_charged = true
    end
    verdict = ADMITTED
  else
    verdict = decide_any(vetoed, entries, count)
  end
  write_records(writes, verdict:byte() == 1)
  return verdict
end

--- Opens the budgets of the skipped calls, because the reply must have a state for every budget.
function finish_records()
  for _, start in ipairs(undecided) do
    for i = 1, unpack_from('<H', steps, start + 6) do
      local budget, number = unpack_from('<HH', steps, start + 8 + (i - 1) * CHECK_SIZE)
      open(budget, all_params[number], false)
    end
  end
end
