-- Decides a batch of calls in order: the twin of algorithm/decision.rs.
--
-- Each key is read once and, if changed, written once. The reply gives the moment, the states as
-- they were read and the verdicts, from which the caller works out every figure of every answer.
-- store/redis/batch.rs describes the arguments and the reply.

local CHARGE_ALWAYS, REFUND = 1, 2
local VETOED, UNREADABLE = 0, '\255\255'

---@type Kind[]
local kinds = { fixed_window, sliding_counter, bucket, sliding_log }

---@type Terms[]
local all_terms = {}
do
  local packed, position = ARGV[1], 1
  while position <= #packed do
    local kind, action, shadow, period, rate, capacity, slack, need, cost, ceiling
    kind, action, shadow, period, rate, capacity, slack, need, cost, ceiling, position =
      unpack_from('<BBBddddddd', packed, position)
    all_terms[#all_terms + 1] = {
      kind = kinds[kind], action = action, shadow = shadow == 1, period = period, rate = rate,
      capacity = capacity, slack = slack, need = need, cost = cost, ceiling = ceiling,
    }
  end
end

-- Lua's stack holds only so many arguments.
local keys = KEYS
---@type (string|false)[]
local states = call('MGET', unpack(keys, 1, min(#keys, 4096)))
for slot = #states + 1, #keys do
  states[slot] = call('MGET', keys[slot])[1]
end

---@type (Meter|false)[]
local meters = {}
---@type string[]
local verdicts = {}

---@param slot integer
---@param terms Terms
---@return Meter|false
local function meter_for(slot, terms)
  local meter = meters[slot]
  if meter == nil then
    local kind = terms.kind
    local blank = kind.blank
    local stored = states[slot] or blank
    meter = #stored == #blank and kind.open(keys[slot], stored, terms.period) or false
    meters[slot], states[slot] = meter, meter and stored or blank
  end
  return meter
end

---@param meter Meter
---@param terms Terms
---@param cost number
local function charge(meter, terms, cost)
  local headroom = terms.ceiling - meter.used
  local amount = cost < headroom and cost or headroom
  if amount > 0 then
    terms.kind.charge(meter, amount, terms)
    meter.changed = true
  end
end

--- Decides `count` identical calls of one enforced check each, in one step.
---@param slot integer
---@param terms Terms
---@param count integer
---@return string
local function decide_run(slot, terms, count)
  local meter = meter_for(slot, terms)
  if not meter then
    return UNREADABLE
  end
  local spare, cost = terms.kind.room(meter, terms) - terms.need, terms.cost
  local admitted = count
  if spare < 0 then
    admitted = 0
  elseif spare < cost * (count - 1) then
    admitted = floor(spare / cost) + 1
  end
  charge(meter, terms, cost * (terms.action == CHARGE_ALWAYS and count or admitted))
  return admitted == 1 and '\1\0' or pack('<H', admitted)
end

---@class Part  One check of the call being decided.
---@field meter Meter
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
---@param allowed boolean
---@return string
local function report(part, allowed)
  local meter, terms = part.meter, part.terms
  local falls_to = assert(terms.kind.falls_to)
  local level, fits_at = terms.capacity - terms.need, now
  if level >= 0 and not (allowed and part.fits) then
    fits_at = falls_to(meter, level)
  end
  return pack('<Bddd', part.fits and 1 or 0, meter.used, fits_at, falls_to(meter, 0))
end

--- Decides one call of any shape: all or nothing.
---@param parts Part[]
---@param count integer
---@param vetoed boolean
---@return string
local function decide_call(parts, count, vetoed)
  for i = 1, count do
    local meter, terms = parts[i].meter, parts[i].terms
    if terms.action == REFUND and terms.cost > 0 and meter.used > 0 then
      terms.kind.refund(meter, terms.cost)
      meter.changed = true
    end
  end
  for i = 1, count do
    local part = parts[i]
    local terms = part.terms
    part.fits = terms.action == REFUND or terms.need <= terms.kind.room(part.meter, terms)
  end
  local allowed = not vetoed and admits(parts, count)
  for i = 1, count do
    local part = parts[i]
    local terms = part.terms
    if terms.action == CHARGE_ALWAYS or (allowed and part.fits and terms.action ~= REFUND) then
      charge(part.meter, terms, terms.cost)
    end
  end
  local verdict = allowed and '\1\0' or '\0\0'
  for i = 1, count do
    if parts[i].terms.kind.falls_to then
      verdict = verdict .. report(parts[i], allowed)
    end
  end
  return verdict
end

do
  local steps, position, parts = ARGV[2], 1, {}
  while position <= #steps do
    local slot, terms_number, count
    slot, terms_number, count, position = unpack_from('<HHH', steps, position)
    if slot > 0 then
      verdicts[#verdicts + 1] = decide_run(slot, all_terms[terms_number], count)
    else
      local vetoed, readable = terms_number == VETOED, true
      for i = 1, count do
        local part = parts[i] or {}
        slot, terms_number, part.quota, position = unpack_from('<HHH', steps, position)
        part.terms = all_terms[terms_number]
        part.meter = meter_for(slot, part.terms)
        parts[i], readable = part, readable and part.meter ~= false
      end
      verdicts[#verdicts + 1] = readable and decide_call(parts, count, vetoed) or UNREADABLE
    end
  end
end

for slot = 1, #keys do
  local meter = meters[slot]
  if meter and meter.changed then
    meter.kind.save(meter, keys[slot])
  end
end

return pack('<d', now) .. table.concat(states) .. table.concat(verdicts)
