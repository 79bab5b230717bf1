-- Decides each kind of step that is not a sweep.

--- Decides `count` identical calls of one enforced check each, in one step.
---@param budget integer
---@param params Params
---@param count integer
---@return string
local function decide_run(budget, params, count)
  local used, room, changed = open(budget, params, true)
  if not used then
    return UNREADABLE
  end
  local spare, cost, admitted = room - params.need, params.cost, count
  if spare < 0 then
    admitted = 0
  elseif spare < cost * (count - 1) then
    admitted = floor(spare / cost) + 1
  end
  if charge(params, used, cost * (params.even_over and count or admitted)) or changed then
    keep(budget, params.kind)
  end
  return pack('<H', admitted)
end

--- What the budgets of a plain call were before it, by the call's checks.
---@type table<integer, string?>, table<integer, number?>
local before, ends_before = {}, {}

--- Admits a call whose checks are all enforced, on small budgets of their own, in one pass. If one
--- does not fit it leaves all as they were, for `decide_call`.
---@param count integer
---@return boolean admitted
local function admit_plain(count)
  for i = 1, count do
    local budget, number = unpack_from('<HH', steps, position + (i - 1) * CHECK_SIZE)
    local params, earlier = all_params[number], edited[budget]
    local kind = params.kind --[[@as Kind]]
    local stored, used, room, changed = earlier or found[budget], nil, nil, nil
    if not stored then
      stored, found[budget] = kind.blank, kind.blank
    end
    if #stored == #kind.blank and not unreadable[budget] then
      used, room, changed = kind.open(stored, params, keys[budget], true)
    end
    if not used or params.need > room then
      for undone = 1, i - 1 do
        budget = unpack_from('<H', steps, position + (undone - 1) * CHECK_SIZE)
        edited[budget], edited_ends[budget] = before[undone], ends_before[undone]
      end
      return false
    end
    before[i], ends_before[i] = earlier, edited_ends[budget]
    local amount = used + params.cost <= params.ceiling and params.cost or params.ceiling - used
    if amount > 0 then
      kind.charge(amount, params)
    end
    if amount > 0 or changed then
      local closed, ends, ended = kind.close()
      edited[budget], edited_ends[budget], found_ends[budget] = closed, ends, found_ends[budget] or ended
    end
  end
  return true
end

--- The checks of the call being decided. One table serves every call.
---@type Part[]
local parts = {}

--- Reads a call's checks, of which so many are on pools, and applies its refunds.
---@param count integer
---@param pools integer
---@return string? adaptive_limits
local function read_call(count, pools)
  local refunds = false
  for i = 1, count do
    local part, budget, number, quota = parts[i] or {}, unpack_from('<HHH', steps, position + (i - 1) * CHECK_SIZE)
    parts[i], part.budget, part.params, part.quota = part, budget, all_params[number], quota
    refunds = refunds or part.params.action == REFUND
  end
  position = position + count * CHECK_SIZE
  local limits = pools > 0 and read_pools(parts, pools) or nil
  if refunds then
    refund(parts, count)
  end
  return limits
end

--- Decides the call whose checks come next in the steps.
---@param step integer
---@param vetoed integer
---@param pools integer
---@param count integer
---@return string
local function decide_any(step, vetoed, pools, count)
  local limits = read_call(count, pools)
  local verdict = (step == GUARDED and decide_guarded or decide_call)(parts, count, vetoed == 1)
  return limits and verdict ~= UNREADABLE and verdict .. limits or verdict
end
