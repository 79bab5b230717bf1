-- The Lua version of algorithm.rs, included in Redis's general script. redis.rs describes its arguments.

local PAR, DOUBLINGS, YEAR, BOUNDLESS = 256, 19, 365 * 86400 * 1e6, 1e15

--- The current price of a call. It is 0 while at least half of the bucket is left.
---@param capacity number
---@param used number
---@return number
local function price_at(capacity, used)
  if 2 * used <= capacity or capacity == 0 then
    return 0
  end
  local depth = used < capacity and (2 * used - capacity) / capacity * DOUBLINGS or DOUBLINGS
  local doublings = depth - depth % 1
  local price = PAR / 4 * (1 + depth - doublings) * 2 ^ doublings
  return price - price % 1
end

--- Returns a call's cost as time at the pool's rate, the debt at which a tenant is denied, and the cap on debt.
---@param pool Params
---@return number time, number tolerance, number ceiling
local function tariff_of(pool)
  local unit = pool.period / pool.rate
  local refill = min(pool.capacity * unit, YEAR)
  return pool.cost * unit, floor(refill / 2) + 1, floor(refill * 4) + 1
end

--- Lets a new tenant's key be created even in a full Redis, which refuses new budgets. Otherwise the pool would stop
--- limiting.
---@param key integer
local function admit_key(key)
  if found[key] == '?' then
    found[key] = false
  end
end

---@param capacity number
---@param used number
---@param held number
---@param weight number
---@return boolean
local function may_take(capacity, used, held, weight)
  local free = max(capacity - used, 0)
  if free == 0 or (held == used and free * 34 > capacity) then
    return true
  end
  local ease = free / max(capacity / 25, min(capacity / 4, 24))
  return held <= weight * capacity * ease * ease * ease
end

---@param pool Params
---@param tenant Params
---@param used number
---@param held number
---@param weight number
local function set_tenant_params(pool, tenant, used, held, weight)
  tenant.action, tenant.charges_if_over, tenant.shadow = pool.action, pool.charges_if_over, pool.shadow
  tenant.need, tenant.capacity = 1, BOUNDLESS
  if pool.meter.count_expired then
    tenant.capacity = may_take(pool.capacity, used, held, weight) and BOUNDLESS or 0
  else
    local price = pool.action == REFUND and pool.charge_position or price_at(pool.capacity, used)
    pool.price = price
    if price > 0 and pool.rate > 0 then
      local time
      time, tenant.capacity, tenant.ceiling = tariff_of(pool)
      tenant.cost = min(floor(time * price / PAR / weight + 0.5), tenant.ceiling)
    end
  end
  if pool.action == CHARGE_ADMITTED and (used + pool.need > pool.capacity or held >= tenant.capacity) then
    pool.cost, tenant.cost, pool.is_not_due = 0, 0, true
  end
end

--- Sets the parameters of the pool's check, and of its tenant's, which is the next.
---@param checks Check[]
---@param number integer
---@return string
local function prepare(checks, number)
  local pool, tenant = checks[number], checks[number + 1]
  local weight
  weight, position = unpack_from('<H', steps, position)
  admit_key(tenant.budget)
  local used, held = look_at(pool), look_at(tenant)
  if used and held then
    -- Other checks may share these parameters, so change copies.
    pool.params = setmetatable({}, { __index = pool.params })
    tenant.params = setmetatable({}, { __index = tenant.params })
    set_tenant_params(pool.params, tenant.params, used, held, weight)
  end
  return ''
end

---@type table<string, any>
local tenant_params = { period = 1, rate = 1, capacity = 0, slack = 0 }

--- A fast path for `count` plain calls on one bucket. It saves 52% of Redis's CPU in the benchmark's `fair-100k`.
--- Their tenants and weights are read from `steps`.
---@param budget integer
---@param params Params
---@param count integer
local function decide_bucket_calls(budget, params, count)
  local meter, capacity, need, cost = params.meter --[[@as Meter]], params.capacity, params.need, params.cost
  local time, tolerance, ceiling = tariff_of(params)
  local used, room = open(budget, params, true)
  local taken, last = 0, #verdicts
  tenant_params.meter = meter
  for i = 1, count do
    local tenant, weight
    tenant, weight, position = unpack_from('<HH', steps, position)
    admit_key(tenant)
    local owed, verdict = open(tenant, tenant_params, false), DENIED
    if not used or not owed then
      verdict = UNREADABLE
    elseif need <= room - taken then
      local price = price_at(capacity, used + taken)
      if price == 0 or owed < tolerance then
        local more = time * price / PAR / weight + 0.5
        more = more - more % 1
        more = owed + more < ceiling and more or ceiling - owed
        if more > 0 then
          meter.charge(more, tenant_params)
          keep(tenant, meter)
        end
        verdict, taken = ADMITTED, taken + cost
      end
    end
    verdicts[last + i] = verdict
  end
  local _, _, changed = open(budget, params, true)
  if used and (charge(params, used, taken) or changed) then
    keep(budget, meter)
  end
end

return { prepare = prepare, decide_bucket_calls = decide_bucket_calls }
