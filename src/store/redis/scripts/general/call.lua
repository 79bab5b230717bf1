-- Decides one call of any shape.

--- Whether a call passes: quota descriptors deny it only if all of them do.
---@param checks Check[]
---@param count integer
---@return boolean
local function admits(checks, count)
  local quota, quota_fits, any_quota_fits = 0, false, false
  for i = 1, count do
    local check = checks[i]
    local passes = check.fits or check.params.shadow
    if check.quota == 0 then
      if not passes then
        return false
      end
    elseif check.quota == quota then
      quota_fits = quota_fits and passes
    else
      quota, quota_fits, any_quota_fits = check.quota, passes, any_quota_fits or quota_fits
    end
  end
  return quota == 0 or any_quota_fits or quota_fits
end

--- The reports on a check of which the replica needs only the verdict.
local ONLY_FITS = '\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'
local ONLY_FAILS = '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0'

--- Encodes the report on a check with a large state (a log or permits), which is not sent back to the replica.
---@param check Check
---@return string
local function report(check)
  local params = check.params
  if params.needs_no_figures then
    return check.fits and ONLY_FITS or ONLY_FAILS
  end
  local used, falls_to = open(check.budget, params, false), assert(params.meter.falls_to)
  local level, fits_at = params.capacity - params.need, now
  if level >= 0 then
    fits_at = falls_to(level)
  end
  return pack('<Bddd', check.fits and 1 or 0, used, fits_at, falls_to(0))
end

--- Applies a call's refunds, unless a budget is unreadable.
---@param checks Check[]
---@param count integer
local function refund(checks, count)
  for i = 1, count do
    local used, _, changed = open(checks[i].budget, checks[i].params, false)
    if not used then
      return
    elseif changed then
      keep(checks[i].budget, checks[i].params.meter)
    end
  end
  for i = 1, count do
    local budget, params = checks[i].budget, checks[i].params
    if params.action == REFUND and params.cost > 0 and open(budget, params, false) > 0 then
      params.meter.refund(params.cost, params)
      keep(budget, params.meter)
    end
  end
end

--- The reports of the call being decided. The table is reused for every call.
---@type string[]
local reports = {}

--- Decides a call, all or nothing, and charges it. Returns the verdict followed by the reports.
---@param checks Check[]
---@param count integer
---@param vetoed boolean
---@return string
local function decide_call(checks, count, vetoed)
  local readable = true
  for i = 1, count do
    local check = checks[i]
    local params = check.params
    local used, room, changed = open(check.budget, params, params.action ~= REFUND)
    if changed then
      keep(check.budget, params.meter)
    end
    readable = readable and used ~= nil
    check.fits = readable and not check.is_barred and (params.action == REFUND or params.need <= room)
  end
  if not readable then
    return UNREADABLE
  end
  local allowed = not vetoed and admits(checks, count)
  for i = 1, count do
    local check = checks[i]
    local params = check.params
    local due = params.charges_if_over and not check.is_barred
    if check.fits then
      due = params.action == CHARGE_ALWAYS or (allowed and params.action ~= REFUND)
    end
    check.is_charged = due
    if due then
      if charge(params, assert(open(check.budget, params, false)), params.cost) then
        keep(check.budget, params.meter)
      end
    end
  end
  -- Report in reverse order: a budget's last check has the longest wait, and a log's search allowance may run out.
  for i = count, 1, -1 do
    reports[i] = checks[i].params.meter.falls_to and report(checks[i]) or ''
  end
  return (allowed and ADMITTED or DENIED) .. table.concat(reports, '', 1, count)
end
