-- The open permits, in a sorted set of ids by the moment at which each frees itself.

local concurrency = { blank = '' }

-- Expired permits go a few at a time, so that one call never holds Redis for long.
local DELETIONS_PER_BATCH = 256

---@type table<string, integer>
local counts = {}
local key = ''

---@param terms Terms
---@param name string
---@return number? used, number? room
function concurrency.open(_, terms, name)
  key = name
  if not counts[key] then
    local expired = redis.pcall('ZCOUNT', key, '-inf', now)
    if type(expired) ~= 'number' then
      return nil
    end
    counts[key] = call('ZCARD', key) - expired
    if expired > 0 then
      call('ZREMRANGEBYRANK', key, 0, min(expired, DELETIONS_PER_BATCH) - 1)
    end
  end
  return counts[key], terms.capacity - counts[key]
end

---@param terms Terms
---@return boolean
local function is_open(terms)
  return tonumber(call('ZSCORE', key, terms.mark) or 0) > now
end

--- Topping a permit up renews it, if it is still open.
---@param terms Terms
function concurrency.charge(_, terms)
  if terms.action == CHARGE_ADMITTED or is_open(terms) then
    counts[key] = counts[key] + call('ZADD', key, now + terms.period, terms.mark)
  end
end

---@param terms Terms
function concurrency.refund(_, terms)
  if is_open(terms) then
    counts[key] = counts[key] - call('ZREM', key, terms.mark)
  end
end

---@return number
function concurrency.falls_to()
  return counts[key] > 0 and tonumber(call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]) or now
end

---@return string, number, number
function concurrency.close()
  return '', 0, 0
end

---@param name string
function concurrency.save(name)
  key = name
  call('EXPIREAT', key, expiry(concurrency.falls_to()))
end

return concurrency
