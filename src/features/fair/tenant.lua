-- What bucket.lua and permits.lua share.

local BOUNDLESS = 1e15

--- Reads a fair check's arguments, and opens its two budgets. The counts are nil if a budget is unreadable.
---@param pool Check
---@param tenant Check
---@return integer key, number weight, number id, boolean is_call, number? used, number? held
local function open_pair(pool, tenant)
  local key, weight, id, only_reads
  key, weight, id, only_reads, position = unpack_from('<HHI4B', steps, position)
  -- A full Redis refuses new budgets. A new tenant's must be created, or else the pool would stop limiting.
  if found[tenant.budget] == '?' then
    found[tenant.budget] = false
  end
  return budget_count + key, weight, id, only_reads == 0 and not pool.is_barred, look_at(pool), look_at(tenant)
end

--- Keeps both checks from being charged, since one does not fit. Only a shadow or a quota could still be.
---@param pool Check
---@param tenant Check  Its parameters must be its own.
local function charge_neither(pool, tenant)
  if pool.params.shadow or pool.quota ~= 0 then
    pool.params = setmetatable({ cost = 0, is_not_due = true }, { __index = pool.params })
    tenant.params.cost = 0
  end
end
