-- Gives a call's checks on pools their parameters: the twin of algorithm/pool.rs.

---@param params Params
---@return Params
local function copy(params)
  return setmetatable({}, { __index = params })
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

--- Takes a check's budget in hand, and gives what is used: nil if it is unreadable.
---@param part Part
---@return number?
local function look_at(part)
  local used, _, changed = open(part.budget, part.params, false)
  if changed then
    keep(part.budget, part.params.kind)
  end
  return used
end

---@param pool Params
---@param tenant Params
---@param used number
---@param held number
---@param weight number
local function set_tenant_params(pool, tenant, used, held, weight)
  tenant.action, tenant.even_over, tenant.shadow = pool.action, pool.even_over, pool.shadow
  tenant.need, tenant.capacity = 1, BOUNDLESS
  if pool.kind.count_expired then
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

--- Reads the `count` pools that come next in the steps, as store/redis/pools.rs has them. Gives their
--- adaptive limits, for the reply.
---@param parts Part[]
---@param count integer
---@return string
local function read_pools(parts, count)
  local limits = ''
  for _ = 1, count do
    local number, weight, level
    number, weight, level, position = unpack_from('<HHH', steps, position)
    local part = parts[number]
    local used = look_at(part)
    part.params = copy(part.params)
    if level > 0 and used then
      part.params.capacity = adapt(level, part.params)
      limits = limits .. pack('<d', part.params.capacity)
    elseif level > 0 then
      states[level], position = states[level] or read_state(level), position + 48
    end
    if weight > 0 then
      local tenant = parts[number + 1]
      admit_key(tenant.budget)
      local held = look_at(tenant)
      tenant.params = copy(tenant.params)
      if used and held then
        set_tenant_params(part.params, tenant.params, used, held, weight)
      end
    end
  end
  return limits
end
