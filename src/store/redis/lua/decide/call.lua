-- Decides one call of any shape.

---@class Part  One check of the call being decided.
---@field budget integer
---@field params Params
---@field quota integer
---@field fits boolean
---@field is_blocked? boolean
---@field is_charged? boolean

--- Whether a call passes: quota descriptors deny it only if all of them do.
---@param parts Part[]
---@param count integer
---@return boolean
local function admits(parts, count)
  local quota, quota_fits, any_quota_fits = 0, false, false
  for i = 1, count do
    local part = parts[i]
    local passes = part.fits or part.params.shadow
    if part.quota == 0 then
      if not passes then
        return false
      end
    elseif part.quota == quota then
      quota_fits = quota_fits and passes
    else
      quota, quota_fits, any_quota_fits = part.quota, passes, any_quota_fits or quota_fits
    end
  end
  return quota == 0 or any_quota_fits or quota_fits
end

--- Describes a check whose state stays in Redis.
---@param part Part
---@return string
local function report(part)
  local params = part.params
  local used, falls_to = open(part.budget, params, false), assert(params.kind.falls_to)
  local level, fits_at = params.capacity - params.need, now
  if level >= 0 then
    fits_at = falls_to(level)
  end
  return pack('<Bddd', part.fits and 1 or 0, used, fits_at, falls_to(0))
end

--- Applies a call's refunds, unless a budget is unreadable.
---@param parts Part[]
---@param count integer
local function refund(parts, count)
  for i = 1, count do
    local used, _, changed = open(parts[i].budget, parts[i].params, false)
    if not used then
      return
    elseif changed then
      keep(parts[i].budget, parts[i].params.kind)
    end
  end
  for i = 1, count do
    local budget, params = parts[i].budget, parts[i].params
    if params.action == REFUND and params.cost > 0 and open(budget, params, false) > 0 then
      params.kind.refund(params.cost, params)
      keep(budget, params.kind)
    end
  end
end

--- Those of the call being decided. One table serves every call.
---@type string[]
local reports = {}

--- All or nothing.
---@param parts Part[]
---@param count integer
---@param vetoed boolean
---@return string
local function decide_call(parts, count, vetoed)
  local readable = true
  for i = 1, count do
    local part = parts[i]
    local params = part.params
    local used, room, changed = open(part.budget, params, params.action ~= REFUND)
    if changed then
      keep(part.budget, params.kind)
    end
    readable = readable and used ~= nil
    part.fits = readable and not part.is_blocked and (params.action == REFUND or params.need <= room)
  end
  if not readable then
    return UNREADABLE
  end
  local allowed = not vetoed and admits(parts, count)
  for i = 1, count do
    local part = parts[i]
    local params = part.params
    local due = params.even_over and not part.is_blocked
    if part.fits then
      due = params.action == CHARGE_ALWAYS or (allowed and params.action ~= REFUND)
    end
    part.is_charged = due
    if due then
      if charge(params, assert(open(part.budget, params, false)), params.cost) then
        keep(part.budget, params.kind)
      end
    end
  end
  -- Last first: of a budget's checks the last waits longest, and a log's searching may run out.
  for i = count, 1, -1 do
    reports[i] = parts[i].params.kind.falls_to and report(parts[i]) or ''
  end
  return (allowed and ADMITTED or DENIED) .. table.concat(reports, '', 1, count)
end
