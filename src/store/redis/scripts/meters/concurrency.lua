-- The concurrency meter. It keeps permits in a sorted set of ids, scored by expiry time.
--
-- In a Cluster slot that is moving, Redis fails any command on a key that the script has emptied. So
-- a freed permit is only marked as ended, and deleting is the last thing that `save` does.

---@class Permits
---@field key string
---@field open integer  How many permits are open.
---@field ended integer  How many have ended but are still in the set.
---@field written integer  How many writes this batch has made.
---@field is_extended boolean  Whether a permit has been taken or renewed, so that the set may need a later expiry.
---@field last_end? number  The latest expiry time of an open permit, if known.
---@field retention? number  How long the set is kept after `last_end`.

local concurrency = { blank = '' }
---@type table<string, Permits>
local sets = {}
---@type Permits
local permits

-- A save deletes at most this many more ended permits than the batch wrote, so that it never blocks Redis for long.
local DELETIONS_PER_SAVE = 64

---@type table<number, string>
local texts = {}

--- Returns a whole number as a command's argument. Redis is slow to format one, and most recur in a batch.
---@param number number
---@return string
local function text_of(number)
  local text = texts[number] or string.format('%d', number)
  texts[number] = text
  return text
end

---@param params Params
---@param key string
---@return number? used, number? room, boolean? changed
function concurrency.open(_, params, key)
  local has_ended = false
  permits = sets[key]
  if not permits then
    local ended = redis.pcall('ZCOUNT', key, '-inf', text_of(now))
    if type(ended) ~= 'number' then
      return nil
    end
    permits = { key = key, open = call('ZCARD', key) - ended, ended = ended, written = 0, is_extended = false }
    sets[key], has_ended = permits, ended > 0
  end
  return permits.open, params.capacity - permits.open, has_ended
end

---@param params Params
---@return boolean
local function is_open(params)
  return tonumber(call('ZSCORE', permits.key, text_of(params.charge_position)) or 0) > now
end

--- Changes the expiry time of a permit that is in the set.
---@param params Params
---@param ends number
---@param opened integer  1 if this opens it, and -1 if this ends it.
local function move(params, ends, opened)
  call('ZADD', permits.key, text_of(ends), text_of(params.charge_position))
  permits.open, permits.ended = permits.open + opened, permits.ended - opened
  permits.written, permits.last_end = permits.written + 1, nil
end

--- Takes a permit. An extra charge instead renews the permit, if it is still open.
---@param params Params
function concurrency.charge(_, params)
  local ends, takes = now + params.period, params.action == CHARGE_ADMITTED
  permits.is_extended = true
  if takes and call('ZADD', permits.key, 'NX', text_of(ends), text_of(params.charge_position)) == 1 then
    local last_end = permits.open == 0 and ends or permits.last_end
    permits.open, permits.written = permits.open + 1, permits.written + 1
    permits.last_end = last_end and max(last_end, ends)
  elseif is_open(params) then
    move(params, ends, 0)
  elseif takes then
    move(params, ends, 1)
  end
end

---@param params Params
function concurrency.refund(_, params)
  if is_open(params) then
    move(params, 0, -1)
  end
end

---@return number
function concurrency.falls_to()
  if permits.open == 0 then
    return now
  end
  permits.last_end = permits.last_end or tonumber(call('ZRANGE', permits.key, '-1', '-1', 'WITHSCORES')[2])
  return permits.last_end
end

--- Returns how many permits have expired since a time. It also has the set kept for `retention` after the last expiry.
---@param since number
---@param retention number
---@return integer
function concurrency.count_expired(since, retention)
  permits.retention = retention
  return permits.ended > 0 and since < now and call('ZCOUNT', permits.key, since + 1, now) or 0
end

---@return string, number, number
function concurrency.close()
  return '', 0, 0
end

---@param key string
function concurrency.save(key)
  permits = sets[key]
  if permits.open == 0 then
    call('UNLINK', key)
    return
  end
  if permits.is_extended then
    call('EXPIREAT', key, expiry(concurrency.falls_to() + (permits.retention or 0)))
  end
  if permits.ended > 0 then
    call('ZREMRANGEBYRANK', key, '0', text_of(min(permits.ended, permits.written + DELETIONS_PER_SAVE) - 1))
  end
end

return concurrency
