-- The meter behind the token bucket, GCRA and the leaky bucket: see algorithm/bucket.rs.

local MAX_WAIT = 100 * 365 * 86400 * 1e6

local bucket = { blank = string.rep('\0', 25) }
local spent, credit, at, rate, period, was_full_at = 0, 0, 0, 0, 0, 0

---@param stored string
---@param params Params
---@param judging boolean
---@return number? used, number? room, boolean? changed
function bucket.open(stored, params, _, judging)
  period = params.period
  spent, credit, at, rate = unpack_from('<I7I6I7I5', stored)
  if spent > EXACT or credit >= period or at > 2 * EXACT or (rate == 0 and spent > 0) then
    return nil
  end
  was_full_at = spent > 0 and at + spent * period / rate or 0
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
  local quicker = judging and params.rate > rate and spent > 0
  if quicker then
    rate = params.rate
  end
  return spent, params.capacity - spent + (credit + params.slack >= period and 1 or 0), quicker
end

---@param amount number
---@param params Params
function bucket.charge(amount, params)
  spent, rate = spent + amount, params.rate
end

---@param amount number
function bucket.refund(amount)
  spent = max(spent - amount, 0)
  if spent == 0 then
    credit = 0
  end
end

--- The expiry is rounded up to a quarter of a period, so that most writes need not change it.
---@return string, number, number
function bucket.close()
  local wait, step = spent * period / rate, period / 4
  local full_at = at + (wait < MAX_WAIT and wait or MAX_WAIT)
  local stored = pack('<I7I6I7I5', spent, credit, at, rate)
  return stored, full_at - full_at % step + step, was_full_at - was_full_at % step + step
end

return bucket
