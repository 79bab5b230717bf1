-- Tracks the budgets that one run of the script may change more than once. Each is written once, at the end.

--- Each is indexed by budget: its new stored form, that form's expiry time, the expiry time of the form that was read,
--- and the function that saves a large state (a log or permits). A table for each budget would be slower.
---@type table<integer, string>, table<integer, number>, table<integer, number>, table<integer, function>
local edited, edited_ends, found_ends, savers = {}, {}, {}, {}
---@type table<integer, boolean>
local unreadable = {}

--- Loads a budget into its meter, with this run's changes so far. Returns nil if the budget is unreadable.
---@param budget integer
---@param params Params
---@param judging boolean
---@return number? used, number? room, boolean? changed
local function open(budget, params, judging)
  local meter = params.meter --[[@as Meter]]
  local blank = meter.blank
  local stored = edited[budget] or found[budget]
  if not stored then
    stored, found[budget] = blank, blank
  end
  if #stored == #blank and not unreadable[budget] then
    local used, room, changed = meter.open(stored, params, keys[budget], judging)
    if used then
      return used, room, changed
    end
  end
  found[budget], unreadable[budget] = blank, true
  return nil
end

--- Notes that the open budget has changed, so that `write_budgets` writes it.
---@param budget integer
---@param meter Meter
local function keep(budget, meter)
  local stored, ends, ended = meter.close()
  edited[budget], edited_ends[budget] = stored, ends
  found_ends[budget], savers[budget] = found_ends[budget] or ended, meter.save
end

--- Charges the open budget, up to its ceiling.
---@param params Params
---@param used number
---@param cost number
---@return boolean changed
local function charge(params, used, cost)
  local amount = min(cost, params.ceiling - used)
  if amount > 0 then
    params.meter.charge(amount, params)
  end
  return amount > 0
end

local function write_budgets()
  for budget, stored in pairs(edited) do
    local save = savers[budget]
    if save then
      save(keys[budget])
    else
      write(keys[budget], stored, edited_ends[budget], found_ends[budget])
    end
  end
end

--- Opens a check's budget without judging the check. Returns the units used, or nil if the budget is unreadable.
---@param check Check
---@return number?
local function look_at(check)
  local used, _, changed = open(check.budget, check.params, false)
  if changed then
    keep(check.budget, check.params.meter)
  end
  return used
end
