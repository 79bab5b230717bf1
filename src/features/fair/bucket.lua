-- The Lua version of algorithm/bucket.rs, included in Redis's general script. redis.rs describes its arguments.

--include tenant.lua

local PAR, DOUBLINGS, SET_ASIDE, SHORTEST_MEMORY, YEAR = 256, 19, 0.25, 3e6, 365 * 86400 * 1e6
local CALLERS, CALLERS_SIZE = '<dddddd', 48

---@class Callers
---@field first_id number
---@field first_until number
---@field second_id number
---@field second_until number
---@field shared_at number  It is 0 while a tenant is alone.
---@field spent number
---@field is_changed? boolean

---@type table<integer, Callers>
local all_callers = {}

--- An unreadable value counts as no callers, and the next change overwrites it.
---@param key integer
---@return Callers
local function callers_of(key)
  if not all_callers[key] then
    local first_id, first_until, second_id, second_until, shared_at, spent = 0, 0, 0, 0, 0, 0
    local stored = found[key]
    if stored and #stored == CALLERS_SIZE then
      first_id, first_until, second_id, second_until, shared_at, spent = unpack_from(CALLERS, stored)
    end
    all_callers[key] = {
      first_id = first_id,
      first_until = first_until < EXACT and first_until or 0,
      second_id = second_id,
      second_until = second_until < EXACT and second_until or 0,
      shared_at = shared_at < EXACT and spent < EXACT and shared_at or 0,
      spent = spent,
    }
  end
  return all_callers[key]
end

---@param callers Callers
---@param id number
---@param capacity number
---@param used number
---@param unit number
---@param is_call boolean  Whether to remember the tenant.
---@return number
local function reserve_for(callers, id, capacity, used, unit, is_call)
  local first_id, first_until = callers.first_id, callers.first_until
  local second_id, second_until = callers.second_id, callers.second_until
  local shared_at, spent = callers.shared_at, callers.spent
  if (first_id == id or first_until <= now) and (second_id == id or second_until <= now) then
    shared_at = 0
  elseif shared_at == 0 then
    shared_at, spent = now, used
  end
  if is_call then
    local memory = used * unit
    memory = memory < SHORTEST_MEMORY and SHORTEST_MEMORY or memory > YEAR and YEAR or memory
    local ends = now + (memory - memory % 1)
    if first_id == id or (second_id ~= id and first_until <= second_until) then
      callers.first_id, callers.first_until = id, ends > first_until and ends or first_until
    else
      callers.second_id, callers.second_until = id, ends > second_until and ends or second_until
    end
    callers.shared_at, callers.spent, callers.is_changed = shared_at, spent, true
  end
  if shared_at == 0 then
    return 0
  end
  local grown = now > shared_at and (now - shared_at) / unit * SET_ASIDE or 0
  local reserve = (capacity > spent and capacity - spent or 0) + grown
  return reserve < capacity / 2 and reserve or capacity / 2
end

---@param free number
---@param reserve number
---@return number
local function price_at(free, reserve)
  if reserve <= free or reserve == 0 then
    return 0
  end
  local depth = free > 0 and (reserve - free) / reserve * DOUBLINGS or DOUBLINGS
  local doublings = depth - depth % 1
  local price = PAR / 4 * (1 + depth - doublings) * 2 ^ doublings
  return price - price % 1
end

--- Returns the debt at which a tenant is denied, and the cap on debt.
---@param reserve number
---@param unit number
---@return number tolerance, number ceiling
local function bounds_of(reserve, unit)
  local refill = min(2 * reserve * unit, YEAR)
  return floor(refill / 2) + 1, floor(refill * 4) + 1
end

--- Sets the parameters of the tenant's check, which follows the pool's. Returns the reserve for the reply.
---@param checks Check[]
---@param number integer
---@return string
local function prepare(checks, number)
  local check, tenant = checks[number], checks[number + 1]
  local key, weight, id, is_call, used, owed = open_pair(check, tenant)
  if not used or not owed then
    return ''
  end
  local pool = check.params
  local unit, reserve, price = pool.period / max(pool.rate, 1), pool.capacity / 2, pool.charge_position
  if pool.action ~= REFUND then
    reserve = reserve_for(callers_of(key), id, pool.capacity, used, unit, is_call)
    price = price_at(pool.capacity - used, reserve)
  end
  -- Other checks may share these parameters, so change copies.
  local own = setmetatable({ capacity = BOUNDLESS }, { __index = tenant.params })
  own.action, own.charges_if_over, own.shadow = pool.action, pool.charges_if_over, pool.shadow
  tenant.params = own
  if price > 0 then
    check.params = setmetatable({ price = price }, { __index = pool })
  end
  if price > 0 and pool.rate > 0 then
    own.capacity, own.ceiling = bounds_of(reserve, unit)
    own.cost = min(floor(pool.cost * unit * price / PAR / weight + 0.5), own.ceiling)
  end
  local fits = not check.is_barred and used + pool.need <= pool.capacity and owed < own.capacity
  if pool.action == CHARGE_ADMITTED and not fits then
    charge_neither(check, tenant)
  end
  return pack('<d', reserve)
end

---@type table<string, any>
local tenant_params = { period = 1, rate = 1, capacity = 0, slack = 0 }

--- Returns a tenant's debt, or nil if it is unreadable, and the time from which a further debt would drain. The usual
--- state, which drains in real time, is read here because that is much cheaper than opening its meter.
---@param tenant integer
---@return number? owed, number at
local function debt_of(tenant)
  local stored = edited[tenant] or found[tenant]
  if stored and #stored == 25 and not unreadable[tenant] then
    local spent, credit, at, rate = unpack_from('<I7I6I7I5', stored)
    if rate == 1 and credit == 0 and spent <= EXACT and at <= now then
      return at + spent > now and at + spent - now or 0, now
    end
  end
  -- A full Redis refuses new budgets: see `open_pair`.
  if stored == '?' then
    found[tenant] = false
  end
  local owed = open(tenant, tenant_params, false)
  return owed, owed and select(3, unpack_from('<I7I6I7', (tenant_params.meter.close()))) or now
end

--- A fast path for `count` plain calls on one bucket. It saves over half of Redis's CPU in the benchmark's `fair-100k`.
--- For each call, `steps` has the tenant's budget and then the usual arguments.
---@param budget integer
---@param params Params
---@param count integer
local function decide_bucket_calls(budget, params, count)
  local meter, capacity, need, cost = params.meter --[[@as Meter]], params.capacity, params.need, params.cost
  local callers = callers_of(budget_count + unpack_from('<H', steps, position + 2))
  local used, room = open(budget, params, true)
  local unit, taken, last = params.period / params.rate, 0, #verdicts
  local reserve, tolerance, ceiling, admitted, denied
  tenant_params.meter = meter
  for i = 1, count do
    local tenant, weight, id
    tenant, weight, id, position = unpack_from('<HxxHI4x', steps, position)
    local verdict, owed, at = UNREADABLE, debt_of(tenant)
    if used and owed then
      local own_reserve = reserve_for(callers, id, capacity, used + taken, unit, true)
      if own_reserve ~= reserve then
        local packed = pack('<d', own_reserve)
        reserve, admitted, denied = own_reserve, ADMITTED .. packed, DENIED .. packed
        tolerance, ceiling = bounds_of(reserve, unit)
      end
      local price = price_at(capacity - (used + taken), reserve)
      verdict = denied
      if need <= room - taken and (price == 0 or owed < tolerance) then
        local more = cost * unit * price / PAR / weight + 0.5
        more = more - more % 1
        more = owed + more < ceiling and more or ceiling - owed
        if more > 0 then
          edited[tenant] = pack('<I7I6I7I5', owed + more, 0, at, 1)
          edited_ends[tenant], found_ends[tenant] = at + owed + more + 1, 0
        end
        verdict, taken = admitted, taken + cost
      end
    end
    verdicts[last + i] = verdict
  end
  local _, _, changed = open(budget, params, true)
  if used and (charge(params, used, taken) or changed) then
    keep(budget, meter)
  end
end

local function finish()
  for key, callers in pairs(all_callers) do
    if callers.is_changed then
      local stored = pack(CALLERS, callers.first_id, callers.first_until, callers.second_id, callers.second_until,
        callers.shared_at, callers.spent)
      call('SET', keys[key], stored, 'EXAT', expiry(max(callers.first_until, callers.second_until)))
    end
  end
end

return { prepare = prepare, decide_bucket_calls = decide_bucket_calls, finish = finish }
