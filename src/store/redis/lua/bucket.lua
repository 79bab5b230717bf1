-- The meter behind the token bucket, GCRA and the leaky bucket: see algorithm/bucket.rs.

---@class Bucket: Meter
---@field credit number
---@field at number
---@field rate number

local bucket = { blank = string.rep('\0', 25) }

---@param stored string
---@param period number
---@return Bucket?
function bucket.open(_, stored, period)
  local spent, credit, at, rate = unpack_from('<I7I6I7I5', stored)
  if spent > EXACT or credit >= period or at > 2 * EXACT or (rate == 0 and spent > 0) then
    return nil
  end
  if now > at then
    local drained
    drained, credit = divide(now - at, rate, credit, period)
    if drained < spent then
      spent = spent - drained
    else
      if drained > spent or credit >= rate then
        credit = 0
      end
      spent = 0
    end
    at = now
  end
  return {
    kind = bucket, period = period, used = spent, changed = false,
    credit = credit, at = at, rate = rate,
  }
end

--- Also takes up a higher rate, as every check does.
---@param meter Bucket
---@param terms Terms
---@return number
function bucket.room(meter, terms)
  local used = meter.used
  if terms.rate > meter.rate and used > 0 then
    meter.rate, meter.changed = terms.rate, true
  end
  if meter.credit + terms.slack >= meter.period then
    return terms.capacity + 1 - used
  end
  return terms.capacity - used
end

---@param meter Bucket
---@param amount number
---@param terms Terms
function bucket.charge(meter, amount, terms)
  meter.used, meter.rate = meter.used + amount, terms.rate
end

---@param meter Bucket
---@param amount number
function bucket.refund(meter, amount)
  meter.used = max(meter.used - amount, 0)
  if meter.used == 0 then
    meter.credit = 0
  end
end

---@param meter Bucket
---@param key string
function bucket.save(meter, key)
  local used, at, rate = meter.used, meter.at, meter.rate
  local wait = used * meter.period / rate
  local stamp = expiry(at + (wait < MAX_WAIT and wait or MAX_WAIT))
  call('SET', key, pack('<I7I6I7I5', used, meter.credit, at, rate), 'EXAT', stamp)
end
