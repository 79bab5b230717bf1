-- The Lua version of algorithm/permits.rs, included in Redis's general script. redis.rs describes its arguments.

--include tenant.lua

local MEMORY, MOST_TENANTS, NEEDIEST, MOST_WITHOUT_CLAIM, SPARE_ONE_IN = 3e6, 16, 4, 2, 200
local LONG_WAIT, EQUAL_TURNS, GOLDEN_RATIO, EPSILON = 1e6, 1 / 16, 0.618033988749895, 1e-6
local KNOWN, KNOWN_SIZE = '<ddddddddd', 72

---@class Known
---@field id number
---@field weight number
---@field priority number
---@field held number
---@field remembered_until number
---@field wanted number
---@field wanted_until number
---@field is_greedy boolean
---@field waiting_since number

---@class Claims
---@field turnovers number
---@field tenants Known[]
---@field by_id table<number, Known>?  Spares a search. It is dropped if a tenant has entries of several priorities.
---@field is_changed? boolean

---@type table<integer, Claims>
local all_claims = {}

--- Puts an entry at a place, which may be another's.
---@param claims Claims
---@param place integer
---@param known Known
local function put(claims, place, known)
  local by_id, displaced = claims.by_id, claims.tenants[place]
  if by_id then
    if displaced then
      by_id[displaced.id] = nil
    end
    claims.by_id = not by_id[known.id] and by_id or nil
    by_id[known.id] = known
  end
  claims.tenants[place] = known
end

--- Reads a pool's claims, without those that have lapsed. An unreadable value counts as none.
---@param stored string|false
---@return Claims
local function read_claims(stored)
  local claims = { turnovers = 0, tenants = {}, by_id = {} }
  if not stored or #stored % KNOWN_SIZE ~= 8 or #stored > 8 + MOST_TENANTS * KNOWN_SIZE then
    return claims
  end
  for at = 9, #stored, KNOWN_SIZE do
    local id, weight, priority, held, remembered_until, wanted, wanted_until, greedy, waiting_since =
      unpack_from(KNOWN, stored, at)
    if now < remembered_until and remembered_until < EXACT then
      put(claims, #claims.tenants + 1, {
        id = id,
        weight = weight,
        priority = priority,
        held = held,
        remembered_until = remembered_until,
        wanted = now < wanted_until and wanted or 0,
        wanted_until = wanted_until,
        is_greedy = now < wanted_until and greedy == 1,
        waiting_since = now < wanted_until and waiting_since or 0,
      })
    end
  end
  claims.turnovers = #claims.tenants > 0 and unpack_from('<d', stored) or 0
  return claims
end

---@param claims Claims
---@return number
local function rounding_of(claims)
  local point = (0.5 + (claims.turnovers - claims.turnovers % 1) * GOLDEN_RATIO) % 1
  return point < EQUAL_TURNS and 0 or point
end

--- Whether the `left` permits that the call would leave free are enough for the other tenants. It stops as soon as
--- they are not, which spares most denials most of the work.
---@param claims Claims
---@param id number
---@param weight number
---@param priority number
---@param held number
---@param capacity number
---@param left number
---@return boolean
local function leaves_enough(claims, id, weight, priority, held, capacity, left)
  local rounding = rounding_of(claims)
  local level, behind, claimed, competes, tenants = (held + rounding) / weight, 0, 0, false, claims.tenants
  for i = 1, #tenants do
    local known = tenants[i]
    if known.id ~= id and known.priority >= priority then
      local due, its_held, wanted = level * known.weight - rounding - EPSILON, known.held, known.wanted
      competes = competes or (wanted > 0 and due >= 0.75 * its_held)
      if due > its_held then
        due = due % 1 > 0 and due - due % 1 + 1 or due
        local claim = (known.is_greedy or due < wanted) and due or wanted
        behind, claimed = behind + due - its_held, claimed + (claim > its_held and claim - its_held or 0)
        if claimed > left then
          return false
        end
      end
    end
  end
  local headroom = capacity < 36 and 1 or floor(math.sqrt(capacity) / 3)
  local spare = competes and min(floor(capacity / SPARE_ONE_IN), headroom) or 0
  return (behind < claimed + headroom and behind or claimed + headroom) + spare <= left
end

---@param claims Claims
---@param id number
---@param weight number
---@param priority number
---@param held number
---@return boolean
local function must_yield(claims, id, weight, priority, held)
  local rounding, tenants = rounding_of(claims), claims.tenants
  local level, own_since, earliest = (held + rounding) / weight, math.huge, math.huge
  for i = 1, #tenants do
    local known = tenants[i]
    local since = known.waiting_since
    if since > 0 and known.id == id then
      own_since = min(since, own_since)
    elseif since > 0 and since + LONG_WAIT <= now and known.priority >= priority then
      earliest = (known.held + rounding) / known.weight <= level and min(since, earliest) or earliest
    end
  end
  return earliest < own_since
end

--- Updates what the tenant holds. Returns its entry of this priority, if it has one.
---@param claims Claims
---@param id number
---@param held number
---@param priority number
---@return Known?
local function set_held(claims, id, held, priority)
  local own
  if claims.by_id then
    own = claims.by_id[id]
    if own then
      own.held = held
    end
    return own and own.priority == priority and own or nil
  end
  for _, known in ipairs(claims.tenants) do
    if known.id == id then
      known.held, own = held, known.priority == priority and known or own
    end
  end
  return own
end

---@param tenants Known[]
---@return boolean
local function has_claims(tenants)
  for i = 1, #tenants do
    if tenants[i].wanted > 0 then
      return true
    end
  end
  return false
end

---@param tenants Known[]
---@param level number
---@param has_claim boolean
---@return integer?
local function place_for(tenants, level, has_claim)
  local least_needy, lacks_claim, stalest, earliest, without_claim = nil, not has_claim, nil, math.huge, 0
  for i = 1, #tenants do
    local known = tenants[i]
    local lacks = known.wanted == 0
    if lacks or i <= NEEDIEST then
      local its_level = (known.held + 0.5) / known.weight
      if (lacks and not lacks_claim) or (lacks == lacks_claim and its_level > level) then
        least_needy, lacks_claim, level = i, lacks, its_level
      end
      without_claim = lacks and without_claim + 1 or without_claim
    end
    if has_claim and i > NEEDIEST and known.wanted_until < earliest then
      stalest, earliest = i, known.wanted_until
    end
  end
  if #tenants < MOST_TENANTS and (has_claim or without_claim < MOST_WITHOUT_CLAIM) then
    return #tenants + 1
  end
  return least_needy or stalest
end

--- Notes how a call has fared. `held` counts its permit, if it fits.
---@param claims Claims
---@param id number
---@param weight number
---@param priority number
---@param held number
---@param fits boolean
local function note(claims, id, weight, priority, held, fits)
  local own = set_held(claims, id, held, priority)
  if not own then
    local place = place_for(claims.tenants, (held + 0.5) / weight, not fits)
    if not place then
      return
    end
    own = {
      id = id,
      weight = weight,
      priority = priority,
      held = held,
      remembered_until = 0,
      wanted = 0,
      wanted_until = 0,
      is_greedy = false,
      waiting_since = 0,
    }
    put(claims, place, own)
  end
  local wanted = own.wanted
  own.weight, own.remembered_until = weight, now + MEMORY
  own.is_greedy = not fits and (own.is_greedy or (wanted > 0 and wanted <= held))
  own.waiting_since = fits and 0 or own.waiting_since > 0 and own.waiting_since or now
  if not fits then
    wanted = (wanted > held and wanted or held) + 1
    own.wanted, own.wanted_until = wanted < priority and wanted or priority, now + MEMORY
  end
end

--- The parameters of each tenant's check, by its number in the call. The tables are reused for every call.
---@type Params[]
local all_tenant_params = {}

--- Gives the tenant's check parameters of its own, under which it fits.
---@param tenant Check
---@param number integer
---@return Params
local function own_params(tenant, number)
  local own, pool = all_tenant_params[number] or { need = 1, needs_no_figures = true }, tenant.params
  own.meter, own.action, own.charges_if_over, own.shadow = pool.meter, pool.action, pool.charges_if_over, pool.shadow
  own.period, own.cost, own.ceiling, own.capacity = pool.period, pool.cost, pool.ceiling, BOUNDLESS
  own.charge_position, all_tenant_params[number], tenant.params = pool.charge_position, own, own
  return own
end

--- Sets the parameters of the tenant's check, which follows the pool's.
---@param checks Check[]
---@param number integer
---@return string
local function prepare(checks, number)
  local check, tenant = checks[number], checks[number + 1]
  local key, weight, id, is_call, used, held = open_pair(check, tenant)
  if not used or not held then
    return ''
  end
  local claims = all_claims[key] or read_claims(found[key])
  all_claims[key] = claims
  -- The tenant's parameters start as the pool's were before an adaptive limit lowered them.
  local pool, priority = check.params, tenant.params.capacity
  local params = own_params(tenant, number)
  if pool.action == REFUND then
    set_held(claims, id, pool.cost > 0 and held > 0 and held - 1 or held, priority)
    claims.is_changed = true
  elseif pool.action == CHARGE_ADMITTED or pool.cost == 0 then
    local capacity, is_asking = pool.capacity, pool.action == CHARGE_ADMITTED
    local left = capacity - used - pool.need
    local fits = left >= 0 and leaves_enough(claims, id, weight, priority, held, capacity, left)
      and not (left == 0 and must_yield(claims, id, weight, priority, held))
    if left >= 0 and not fits then
      params.capacity = 0
    end
    if is_asking and (check.is_barred or not fits) then
      charge_neither(check, tenant)
    end
    if is_asking and is_call and pool.need <= capacity then
      if fits and has_claims(claims.tenants) then
        claims.turnovers = claims.turnovers + 1 / capacity
      end
      note(claims, id, weight, priority, fits and held + 1 or held, fits)
      claims.is_changed = true
    end
  end
  return ''
end

local function finish()
  for key, claims in pairs(all_claims) do
    if claims.is_changed and #claims.tenants > 0 then
      local parts = { pack('<d', claims.turnovers) }
      for i, known in ipairs(claims.tenants) do
        parts[i + 1] = pack(KNOWN, known.id, known.weight, known.priority, known.held, known.remembered_until,
          known.wanted, known.wanted_until, known.is_greedy and 1 or 0, known.waiting_since)
      end
      call('SET', keys[key], table.concat(parts), 'EXAT', expiry(now + MEMORY))
    end
  end
end

return { prepare = prepare, finish = finish }
