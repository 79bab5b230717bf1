-- The twin of limiter/reservations/record.rs.

---@type table<integer, Kind>
local kinds = {}

--- Reads one charge of the shortcut as the terms that amend it.
---@param at integer
---@return Terms, string key, integer after
local function read_amendment(at)
  local number, period, rate, ceiling, estimate, mark, edge, next_edge, key, after =
    unpack_from('<BI7I7I7I7I7I7I7Hc0', contents, at)
  kinds[number] = kinds[number] or modules[number]()
  -- Of the kinds that stay in Redis, only permits have shortcuts. They are always freed.
  local change = kinds[number].save and -1 or (tonumber(ARGV[2]) or estimate) - estimate
  return {
    kind_number = number,
    kind = kinds[number],
    action = change < 0 and REFUND or CHARGE_ALWAYS,
    even_over = change >= 0,
    shadow = false,
    period = period,
    rate = rate,
    capacity = rate,
    slack = 0,
    need = 0,
    cost = math.abs(change),
    ceiling = ceiling,
    mark = change < 0 and mark or 0,
    edge = edge,
    next_edge = next_edge,
  }, key, after
end

--- A budget that this server does not show may be on another, so only one that is there will do.
---@param budget integer
---@param terms Terms
---@return boolean
local function can_amend(budget, terms)
  local key = keys[budget]
  if terms.kind.save then
    found[budget] = call('EXISTS', key) == 1 and ''
  else
    found[budget] = call('MGET', key)[1]
  end
  local knows_calendar = terms.next_edge == 0 or now < terms.next_edge
  return found[budget] and knows_calendar and open(budget, terms, false) ~= nil
end

--- Changes nothing. Gives nil if the replica must do the amending.
---@return Terms[]?
local function read_amendments()
  if contents:byte(1) ~= SHORTCUT_TAG then
    return nil
  end
  local low, high, shortest_hold, at = unpack_from('<BBI7', contents, 2)
  local amendments, last = {}, 3 + low - 128 + high * 128
  while at <= last do
    local budget = #amendments + 1
    amendments[budget], keys[budget], at = read_amendment(at)
    if amendments[budget].cost > 0 and not can_amend(budget, amendments[budget]) then
      return nil
    end
  end
  return age < shortest_hold and amendments or nil
end

-- A server may refuse a key that was not declared.
local could_read, amendments = pcall(read_amendments)
-- It takes no memory, so a full Redis allows the writes after it.
call('HDEL', KEYS[1], ARGV[1])
if not could_read or not amendments then
  return { age, contents }
end

local states = { pack('<d', now) }
for budget, terms in ipairs(amendments) do
  if terms.cost > 0 then
    local used, _, changed = open(budget, terms, terms.action ~= REFUND)
    if terms.action ~= REFUND then
      changed = charge(terms, assert(used), terms.cost) or changed
    elseif used > 0 then
      terms.kind.refund(terms.cost, terms)
      changed = true
    end
    if changed then
      keep(budget, terms.kind)
    end
  end
  local state = edited[budget] or found[budget] or ''
  states[budget + 1] = (state == '' and '\0' or string.char(terms.kind_number + 1)) .. state
end
write_edits()
return { age, contents, table.concat(states) }
