-- Decides the steps whose budgets other steps may use too.

--- Decides `count` identical calls of one plain check each. It saves 74% of Redis's CPU in the benchmark's `hot-key`.
---@param budget integer
---@param params Params
---@param count integer
---@return string
local function decide_identical(budget, params, count)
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
  if charge(params, used, cost * (params.charges_if_over and count or admitted)) or changed then
    keep(budget, params.meter)
  end
  return pack('<H', admitted)
end

--- For each check of a plain call, its budget's entries in `edited` and `edited_ends` before the call, for undoing it.
---@type table<integer, string?>, table<integer, number?>
local before, ends_before = {}, {}

--- Tries to admit a call of plain checks on distinct budgets in one pass. If a check does not fit, it undoes its
--- changes and returns false, and `decide_call` decides the call. It saves 32% of Redis's CPU in the benchmark's
--- `shared-budget`.
---@param count integer
---@return boolean admitted
local function admit_plain(count)
  for i = 1, count do
    local budget, number = unpack_from('<HH', steps, position + (i - 1) * CHECK_SIZE)
    local params, earlier = all_params[number], edited[budget]
    local meter = params.meter --[[@as Meter]]
    local stored, used, room, changed = earlier or found[budget], nil, nil, nil
    if not stored then
      stored, found[budget] = meter.blank, meter.blank
    end
    if #stored == #meter.blank and not unreadable[budget] then
      used, room, changed = meter.open(stored, params, keys[budget], true)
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
      meter.charge(amount, params)
    end
    if amount > 0 or changed then
      local closed, ends, ended = meter.close()
      edited[budget], edited_ends[budget], found_ends[budget] = closed, ends, found_ends[budget] or ended
    end
  end
  return true
end

--- The checks of the call being decided. The table is reused for every call.
---@type Check[]
local checks = {}

--- The features made so far, by number.
---@type Feature[]
local features = {}

---@param number integer
---@return Feature
local function feature(number)
  features[number] = features[number] or make_feature(number)
  return features[number]
end

--- Reads the next `count` checks from the steps. Returns whether any is a refund.
---@param count integer
---@return boolean
local function read_checks(count)
  local has_refunds = false
  for i = 1, count do
    local check, budget, number, quota = checks[i] or {}, unpack_from('<HHH', steps, position + (i - 1) * CHECK_SIZE)
    checks[i], check.budget, check.params, check.quota = check, budget, all_params[number], quota
    has_refunds = has_refunds or check.params.action == REFUND
  end
  position = position + count * CHECK_SIZE
  return has_refunds
end

--- What each feature entry of the call being decided adds to the reply. The table is reused for every call.
---@type string[]
local outputs = {}

--- Decides the call whose checks and feature entries come next in the steps.
---@param vetoed integer
---@param entries integer
---@param count integer
---@return string
local function decide_any(vetoed, entries, count)
  local has_refunds = read_checks(count)
  for i = 1, entries do
    local number, check
    number, check, position = unpack_from('<BH', steps, position)
    outputs[i] = (features[number] or feature(number)).prepare(checks, check)
  end
  if has_refunds then
    refund(checks, count)
  end
  local verdict = decide_call(checks, count, vetoed == 1)
  if entries == 0 then
    return verdict
  end
  for i = 1, count do
    local check = checks[i]
    if check.on_decided and verdict ~= UNREADABLE then
      check.on_decided(check)
    end
    check.on_decided, check.is_barred = nil, nil
  end
  if verdict == UNREADABLE then
    return verdict
  end
  return verdict .. (entries == 1 and outputs[1] or table.concat(outputs, '', 1, entries))
end
