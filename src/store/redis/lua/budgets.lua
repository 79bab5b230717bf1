-- The batch's budgets. Each key is read once and, if changed, written once.

---@type Terms[]
local all_terms = {}
do
  local packed, position, kinds = ARGV[1], 1, {}
  while position <= #packed do
    local terms, after = read_terms(packed, position)
    local number = terms.kind_number
    kinds[number] = kinds[number] or modules[number]()
    terms.kind = kinds[number]
    all_terms[#all_terms + 1], position = terms, after
  end
end

local keys = KEYS
if ARGV[4] == '1' then
  table.remove(keys, 1)
end
-- Lua's stack holds only so many arguments.
---@type (string|false)[]
local found = call('MGET', unpack(keys, 1, min(#keys, 4096)))
for budget = #found + 1, #keys do
  found[budget] = call('MGET', keys[budget])[1]
end

-- A full Redis refuses a script's first write if that could take memory, and none after it. So after
-- a write that takes none, the budgets that it holds can be charged. The others read as unreadable.
if ARGV[5] == '1' then
  local tried = redis.pcall('SETRANGE', keys[1], 0, '')
  if type(tried) == 'table' and string.find(tried.err, 'OOM') then
    redis.pcall('GETEX', keys[1])
    for budget, key in ipairs(keys) do
      if not found[budget] and call('EXISTS', key) == 0 then
        found[budget] = '?'
      end
    end
  end
end

-- A classic key is one window of a fixed-window budget, shared with envoyproxy/ratelimit. It holds a
-- decimal count. The window is in its name, so it stores no end and never rolls over.
---@type table<string, boolean>
local is_classic = {}
for position = 1, #ARGV[3], 10 do
  local budget, ends = unpack_from('<Hd', ARGV[3], position)
  local count = tonumber(string.match(found[budget] or '0', '^%-?%d+$'))
  found[budget] = count and pack('<I7I7', max(ends, now + 1), max(min(count, 1e15), 0)) or '?'
  is_classic[keys[budget]] = true
end

---@type table<integer, { kind: Kind, stored: string, ends: number, ended: number }>
local edits = {}
---@type table<integer, boolean>
local unreadable = {}

--- Takes a budget in hand, as the batch has left it so far.
---@param budget integer
---@param terms Terms
---@param judging boolean
---@return number? used, number? room, boolean? changed
local function open(budget, terms, judging)
  local kind = terms.kind --[[@as Kind]]
  local edit = edits[budget]
  local blank = kind.blank
  local stored = edit and edit.stored or found[budget]
  if not stored then
    stored, found[budget] = blank, blank
  end
  if #stored == #blank and not unreadable[budget] then
    local used, room, changed = kind.open(stored, terms, keys[budget], judging)
    if used then
      return used, room, changed
    end
  end
  found[budget], unreadable[budget] = blank, true
  return nil
end

--- Notes that the budget in hand has changed.
---@param budget integer
---@param kind Kind
local function keep(budget, kind)
  local stored, ends, ended = kind.close()
  local edit = edits[budget]
  if edit then
    edit.stored, edit.ends = stored, ends
  else
    edits[budget] = { kind = kind, stored = stored, ends = ends, ended = ended }
  end
end

--- Setting an expiry costs more than the write, so one that is late enough stays.
---@param key string
---@param stored string
---@param ends number
---@param ended number
local function write(key, stored, ends, ended)
  if is_classic[key] then
    -- Late, for programs whose clocks are behind.
    call('SET', key, string.format('%d', (unpack_from('<I7', stored, 8))), 'EXAT', expiry(ends + 1e7))
  elseif ends <= ended then
    call('SETRANGE', key, '0', stored)
  else
    call('SET', key, stored, 'EXAT', expiry(ends))
  end
end

local function write_edits()
  for budget, edit in pairs(edits) do
    local save = edit.kind.save
    if save then
      save(keys[budget])
    else
      write(keys[budget], edit.stored, edit.ends, edit.ended)
    end
  end
end
