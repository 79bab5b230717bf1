-- The batch's budgets. Each key is read once and, if changed, written once.

local CHARGE_ALWAYS, REFUND, CHARGE_OVERRUN = 1, 2, 3

---@type Terms[]
local all_terms = {}
do
  local packed, position, kinds = ARGV[1], 1, {}
  while position <= #packed do
    local kind, action, shadow, period, rate, capacity, slack, need, cost, ceiling, mark, edge, next_edge, after =
      unpack_from('<BBBdddddddddd', packed, position)
    kinds[kind], position = kinds[kind] or modules[kind](), after
    all_terms[#all_terms + 1] = {
      kind = kinds[kind], action = action, shadow = shadow == 1, period = period, rate = rate,
      capacity = capacity, slack = slack, need = need, cost = cost, ceiling = ceiling, mark = mark,
      edge = edge, next_edge = next_edge, even_over = action == CHARGE_ALWAYS or action == CHARGE_OVERRUN,
    }
  end
end

-- Lua's stack holds only so many arguments.
local keys = KEYS
---@type (string|false)[]
local found = call('MGET', unpack(keys, 1, min(#keys, 4096)))
for slot = #found + 1, #keys do
  found[slot] = call('MGET', keys[slot])[1]
end

-- An alias is a fixed window that other programs share. It holds a decimal count, and its name says
-- which window, so it has no end of its own and never rolls over.
---@type table<string, boolean>
local is_alias = {}
for position = 1, #ARGV[3], 10 do
  local slot, ends = unpack_from('<Hd', ARGV[3], position)
  local count = tonumber(string.match(found[slot] or '0', '^%-?%d+$'))
  found[slot] = count and pack('<I7I7', max(ends, now + 1), max(min(count, 1e15), 0)) or '?'
  is_alias[keys[slot]] = true
end

---@type table<integer, { kind: Kind, stored: string, ends: number, ended: number }>
local edits = {}
---@type table<integer, boolean>
local unreadable = {}

--- Takes a budget in hand, as the batch has left it so far.
---@param slot integer
---@param terms Terms
---@param judging boolean
---@return number? used, number? room, boolean? changed
local function open(slot, terms, judging)
  local kind, edit = terms.kind, edits[slot]
  local blank = kind.blank
  local stored = edit and edit.stored or found[slot]
  if not stored then
    stored, found[slot] = blank, blank
  end
  if #stored == #blank and not unreadable[slot] then
    local used, room, changed = kind.open(stored, terms, keys[slot], judging)
    if used then
      return used, room, changed
    end
  end
  found[slot], unreadable[slot] = blank, true
  return nil
end

--- Notes that the budget in hand has changed.
---@param slot integer
---@param kind Kind
local function keep(slot, kind)
  local stored, ends, ended = kind.close()
  local edit = edits[slot]
  if edit then
    edit.stored, edit.ends = stored, ends
  else
    edits[slot] = { kind = kind, stored = stored, ends = ends, ended = ended }
  end
end

--- Setting an expiry costs more than the write, so one that is late enough stays.
---@param key string
---@param stored string
---@param ends number
---@param ended number
local function write(key, stored, ends, ended)
  if is_alias[key] then
    -- Late, for programs whose clocks are behind.
    call('SET', key, string.format('%d', (unpack_from('<I7', stored, 8))), 'EXAT', expiry(ends + 1e7))
  elseif ends <= ended then
    call('SETRANGE', key, '0', stored)
  else
    call('SET', key, stored, 'EXAT', expiry(ends))
  end
end

local function write_edits()
  for slot, edit in pairs(edits) do
    local save = edit.kind.save
    if save then
      save(keys[slot])
    else
      write(keys[slot], edit.stored, edit.ends, edit.ended)
    end
  end
end
