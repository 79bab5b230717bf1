-- The Lua version of algorithm/permits.rs, included in Redis's general script. redis.rs describes its arguments.

--include tenant.lua

local MEMORY, MOST_TENANTS, NEEDIEST, MOST_WITHOUT_CLAIM, SPARE_ONE_IN = 3e6, 16, 8, 2, 200
local GOLDEN_RATIO, EPSILON = 0.618033988749895, 1e-6
local KNOWN, KNOWN_SIZE = '<dddddddd', 64

---@class Known
---@field id number
---@field weight number
---@field priority number
---@field held number
---@field remembered_until number
---@field wanted number
---@field wanted_until number
---@field is_greedy boolean

---@class Claims
---@field turnovers number
---@field tenants Known[]
---@field is_changed? boolean

---@type table<integer, Claims>
local all_claims = {}

--- Reads a pool's claims, without those that have lapsed. An unreadable value counts as none.
---@param stored string|false
---@return Claims
local function read_claims(stored)
  local tenants = {}
  if not stored or #stored % KNOWN_SIZE ~= 8 or #stored > 8 + MOST_TENANTS * KNOWN_SIZE then
    return { turnovers = 0, tenants = tenants }
  end
  for at = 9, #stored, KNOWN_SIZE do
    local id, weight, priority, held, remembered_until, wanted, wanted_until, greedy = unpack_from(KNOWN, stored, at)
    if now < remembered_until and remembered_until < EXACT then
      tenants[#tenants + 1] = {
        id = id,
        weight = weight,
        priority = priority,
        held = held,
        remembered_until = remembered_until,
        wanted = now < wanted_until and wanted or 0,
        wanted_until = wanted_until,
        is_greedy = now < wanted_until and greedy == 1,
      }
    end
  end
  return { turnovers = #tenants > 0 and unpack_from('<d', stored) or 0, tenants = tenants }
end

--- Returns how many permits the tenant must leave free, and how many of the known tenants have no claim.
---@param claims Claims
---@param id number
---@param weight number
---@param priority number
---@param held number
---@param capacity number
---@return number reserve, integer without_claim
local function kept_from(claims, id, weight, priority, held, capacity)
  local rounding = (0.5 + (claims.turnovers - claims.turnovers % 1) * GOLDEN_RATIO) % 1
  local level, behind, claimed, tenants = (held + rounding) / weight, 0, 0, claims.tenants
  local without_claim, competes = 0, false
  for i = 1, #tenants do
    local known = tenants[i]
    local wanted = known.wanted
    if wanted == 0 then
      without_claim = without_claim + 1
    end
    if known.id ~= id and known.priority >= priority then
      local due, its_held = level * known.weight - rounding - EPSILON, known.held
      competes = competes or (wanted > 0 and due >= 0.75 * its_held)
      if due > its_held then
        due = due % 1 > 0 and due - due % 1 + 1 or due
        local claim = (known.is_greedy or due < wanted) and due or wanted
        behind, claimed = behind + due - its_held, claimed + (claim > its_held and claim - its_held or 0)
      end
    end
  end
  if behind > claimed then
    behind = min(behind, claimed + floor(max(math.sqrt(capacity) / 3, 1)))
  end
  return behind + (competes and floor(capacity / SPARE_ONE_IN) or 0), without_claim
end

--- Returns the tenant's entry of this priority, if it has one.
---@param tenants Known[]
---@param id number
---@param held number
---@param priority number?
---@return Known?
local function set_held(tenants, id, held, priority)
  local own
  for i = 1, #tenants do
    local known = tenants[i]
    if known.id == id then
      known.held, own = held, known.priority == priority and known or own
    end
  end
  return own
end

---@param tenants Known[]
---@param level number
---@param has_claim boolean
---@param without_claim integer
---@return integer?
local function place_for(tenants, level, has_claim, without_claim)
  if #tenants < MOST_TENANTS and (has_claim or without_claim < MOST_WITHOUT_CLAIM) then
    return #tenants + 1
  end
  local least_needy, lacks_claim, stalest, earliest = nil, not has_claim, nil, math.huge
  for i = 1, #tenants do
    local known = tenants[i]
    local lacks = known.wanted == 0
    if lacks or i <= NEEDIEST then
      local its_level = (known.held + 0.5) / known.weight
      if (lacks and not lacks_claim) or (lacks == lacks_claim and its_level > level) then
        least_needy, lacks_claim, level = i, lacks, its_level
      end
    end
    if has_claim and i > NEEDIEST and known.wanted_until < earliest then
      stalest, earliest = i, known.wanted_until
    end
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
---@param without_claim integer
local function note(claims, id, weight, priority, held, fits, without_claim)
  local own = set_held(claims.tenants, id, held, priority)
  if own then
    own.weight, own.remembered_until = weight, now + MEMORY
  else
    local place = place_for(claims.tenants, (held + 0.5) / weight, not fits, without_claim)
    if not place then
      return
    end
    own = {
      id = id,
      weight = weight,
      priority = priority,
      held = held,
      remembered_until = now + MEMORY,
      wanted = 0,
      wanted_until = 0,
      is_greedy = false,
    }
    claims.tenants[place] = own
  end
  own.is_greedy = not fits and (own.is_greedy or (own.wanted > 0 and own.wanted <= held))
  if not fits then
    own.wanted, own.wanted_until = min(max(own.wanted, held) + 1, priority), now + MEMORY
  end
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
  local own = setmetatable({ need = 1, capacity = BOUNDLESS }, { __index = tenant.params })
  tenant.params = own
  if pool.action == REFUND then
    set_held(claims.tenants, id, max(held - min(pool.cost, 1), 0))
    claims.is_changed = true
  elseif pool.action == CHARGE_ADMITTED or pool.cost == 0 then
    local reserve, without_claim = kept_from(claims, id, weight, priority, held, pool.capacity)
    local left = pool.capacity - used - pool.need
    own.capacity = left >= 0 and left < reserve and 0 or BOUNDLESS
    if pool.action == CHARGE_ADMITTED and (check.is_barred or left < reserve) then
      charge_neither(check, tenant)
    end
    if is_call and pool.action == CHARGE_ADMITTED and pool.need <= pool.capacity then
      if left >= reserve and without_claim < #claims.tenants then
        claims.turnovers = claims.turnovers + 1 / pool.capacity
      end
      note(claims, id, weight, priority, left >= reserve and held + 1 or held, left >= reserve, without_claim)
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
          known.wanted, known.wanted_until, known.is_greedy and 1 or 0)
      end
      call('SET', keys[key], table.concat(parts), 'EXAT', expiry(now + MEMORY))
    end
  end
end

return { prepare = prepare, finish = finish }
