-- What a tenant owes for a call on a fair pool: the twin of algorithm/fair.rs, which explains it.

local PAR, DOUBLINGS, YEAR, BOUNDLESS = 256, 19, 365 * 86400 * 1e6, 1e15

--- 0 while at least half of a bucket is left.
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

--- A call's cost as time at the pool's rate; what a tenant may owe and be admitted; and what at most.
---@param pool Params
---@return number time, number tolerance, number ceiling
local function tariff_of(pool)
  local unit = pool.period / pool.rate
  local refill = min(pool.capacity * unit, YEAR)
  return pool.cost * unit, floor(refill / 2) + 1, floor(refill * 4) + 1
end

--- A full Redis takes no new budget. It takes a pool's new tenant, or the pool would go unlimited.
---@param key integer
local function admit_key(key)
  if found[key] == '?' then
    found[key] = false
  end
end
