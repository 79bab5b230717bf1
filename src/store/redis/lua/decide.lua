-- Decides a batch of calls in order: the twin of algorithm/decision.rs.
--
-- The reply gives the moment, the states as they were read and the verdicts, from which the caller
-- works out every figure of every answer. store/redis/batch.rs describes both directions.

local ADMITTED, DENIED, UNREADABLE = '\1\0', '\0\0', '\255\255'

---@type string[]
local verdicts = {}

--- Charges the budget in hand, up to its ceiling.
---@param terms Terms
---@param used number
---@param cost number
---@return boolean changed
local function charge(terms, used, cost)
  local amount = min(cost, terms.ceiling - used)
  if amount > 0 then
    terms.kind.charge(amount, terms)
  end
  return amount > 0
end

--- Decides one call for each of a range of keys that nothing else in the batch touches. Most
--- traffic comes this way, so the loop spells out what `open`, `charge` and `keep` do.
---@param first integer
---@param terms Terms
---@param count integer
local function decide_sweep(first, terms, count)
  local kind = terms.kind --[[@as Kind]]
  local need, cost, ceiling = terms.need, terms.cost, terms.ceiling
  local take, add, close, blank = kind.open, kind.charge, kind.close, kind.blank
  local always, size, offset = terms.even_over, #blank, #verdicts + 1 - first
  for budget = first, first + count - 1 do
    local stored, key, used, room, changed = found[budget], keys[budget], nil, nil, nil
    if not stored then
      stored, found[budget] = blank, blank
    end
    if #stored == size then
      used, room, changed = take(stored, terms, key, true)
    end
    if used then
      local fits, amount = need <= room, used + cost <= ceiling and cost or ceiling - used
      if (fits or always) and amount > 0 then
        add(amount, terms)
        changed = true
      end
      if changed then
        write(key, close())
      end
      verdicts[offset + budget] = fits and ADMITTED or DENIED
    else
      found[budget], verdicts[offset + budget] = blank, UNREADABLE
    end
  end
end

--- Decides `count` identical calls of one enforced check each, in one step.
---@param budget integer
---@param terms Terms
---@param count integer
---@return string
local function decide_run(budget, terms, count)
  local used, room, changed = open(budget, terms, true)
  if not used then
    return UNREADABLE
  end
  local spare, cost, admitted = room - terms.need, terms.cost, count
  if spare < 0 then
    admitted = 0
  elseif spare < cost * (count - 1) then
    admitted = floor(spare / cost) + 1
  end
  if charge(terms, used, cost * (terms.even_over and count or admitted)) or changed then
    keep(budget, terms.kind)
  end
  return pack('<H', admitted)
end

---@class Part  One check of the call being decided.
---@field budget integer
---@field terms Terms
---@field quota integer
---@field fits boolean

--- Whether a call passes: quota descriptors deny it only if all of them do.
---@param parts Part[]
---@param count integer
---@return boolean
local function admits(parts, count)
  local quota, quota_fits, any_quota_fits = 0, false, false
  for i = 1, count do
    local part = parts[i]
    local passes = part.fits or part.terms.shadow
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
  local terms = part.terms
  local used, falls_to = open(part.budget, terms, false), assert(terms.kind.falls_to)
  local level, fits_at = terms.capacity - terms.need, now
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
    local used, _, changed = open(parts[i].budget, parts[i].terms, false)
    if not used then
      return
    elseif changed then
      keep(parts[i].budget, parts[i].terms.kind)
    end
  end
  for i = 1, count do
    local budget, terms = parts[i].budget, parts[i].terms
    if terms.action == REFUND and terms.cost > 0 and open(budget, terms, false) > 0 then
      terms.kind.refund(terms.cost, terms)
      keep(budget, terms.kind)
    end
  end
end

--- Those of the call being decided. One table serves every call.
---@type string[]
local reports = {}

--- Decides one call of any shape: all or nothing.
---@param parts Part[]
---@param count integer
---@param vetoed boolean
---@return string
local function decide_call(parts, count, vetoed)
  local readable = true
  for i = 1, count do
    local part = parts[i]
    local terms = part.terms
    local used, room, changed = open(part.budget, terms, terms.action ~= REFUND)
    if changed then
      keep(part.budget, terms.kind)
    end
    readable = readable and used ~= nil
    part.fits = readable and (terms.action == REFUND or terms.need <= room)
  end
  if not readable then
    return UNREADABLE
  end
  local allowed = not vetoed and admits(parts, count)
  for i = 1, count do
    local part = parts[i]
    local terms = part.terms
    local due = terms.even_over
    if part.fits then
      due = terms.action == CHARGE_ALWAYS or (allowed and terms.action ~= REFUND)
    end
    if due then
      if charge(terms, assert(open(part.budget, terms, false)), terms.cost) then
        keep(part.budget, terms.kind)
      end
    end
  end
  -- Last first: of a budget's checks the last waits longest, and a log's searching may run out.
  for i = count, 1, -1 do
    reports[i] = parts[i].terms.kind.falls_to and report(parts[i]) or ''
  end
  return (allowed and ADMITTED or DENIED) .. table.concat(reports, '', 1, count)
end

do
  local steps, position, parts = ARGV[2], 1, {}
  while position <= #steps do
    local step, first, second, count
    step, first, second, count, position = unpack_from('<HHHH', steps, position)
    if step == SWEEP then
      decide_sweep(first, all_terms[second], count)
    elseif step == RUN then
      verdicts[#verdicts + 1] = decide_run(first, all_terms[second], count)
    elseif step == CALL then
      local refunds = false
      for i = 1, count do
        local part, budget, number, quota, after = parts[i] or {}, unpack_from('<HHH', steps, position)
        parts[i], part.budget, part.terms, part.quota, position = part, budget, all_terms[number], quota, after
        refunds = refunds or part.terms.action == REFUND
      end
      if refunds then
        refund(parts, count)
      end
      verdicts[#verdicts + 1] = decide_call(parts, count, first == 1)
    end
  end
end

write_edits()
return pack('<d', now) .. table.concat(found) .. table.concat(verdicts)
