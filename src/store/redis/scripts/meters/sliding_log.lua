-- The sliding-log meter. It keeps every charge of the trailing period, in a hash of pages.
--
-- A page is a run of (time, amount) entries, oldest first. The field `index` holds a header and a run of the same form
-- with one entry per page: its newest time and its sum. So expiring or searching a long log reads the index and one
-- page, never every entry.

---@class SlidingLog
---@field key string
---@field period number
---@field used number
---@field index Run
---@field stale number  The number of the oldest page not yet deleted.
---@field pages table<number, Run>  The pages read so far.
---@field pending number  Charged in this batch (refunded, if negative), and not yet on a page.

local sliding_log = { blank = '' }
---@type table<string, SlidingLog>
local logs = {}
---@type SlidingLog
local log

local ENTRY, ENTRY_SIZE = '<I7I7', 14
local HEADER, HEADER_SIZE = '<I7I7I7', 21
-- Within these bounds, a page holds as many entries as the log has pages, so both grow as its square root.
local MIN_PAGE, MAX_PAGE = 128, 2048
local DELETIONS_PER_SAVE = 32
-- How many more entries this run may search, in all logs together. When none are left, a retry time is rounded up to
-- the end of a page, so it is a little late but never early.
local searchable = 65536

--include sliding_log/runs.lua

--- A missing page reads as empty: its sum in the index still counts, and expires with it.
---@param number number
---@return Run
local function page(number)
  local run = log.pages[number]
  if not run then
    local text = call('HGET', log.key, number) or ''
    run = read_run(#text % ENTRY_SIZE == 0 and text or '', 0, 1)
    log.pages[number] = run
  end
  return run
end

---@return boolean dropped_any
local function trim()
  local index, cutoff, dropped = log.index, now - log.period, log.used
  if entry(index, index.last) <= cutoff then
    index.first = index.last + 1
  else
    dropped = drop_oldest(index, cutoff)
    local from_page = drop_oldest(page(index.first), cutoff)
    if from_page > 0 then
      local moment, sum = entry(index, index.first)
      put(index, index.first, moment, sum, -from_page)
    end
    dropped = dropped + from_page
  end
  log.used = log.used - dropped
  return dropped > 0
end

---@param amount number
local function append(amount)
  local index = log.index
  local number, newest, sum = index.last, entry(index, index.last)
  local run = number >= index.first and page(number)
  local size = max(MIN_PAGE, min(number - index.first, MAX_PAGE))
  if not run or (newest < now and run.last - run.first + 1 >= size) then
    run, number, sum = read_run('', 0, 1), number + 1, 0
    log.pages[number] = run
  end
  local moment, last_moment, held = max(now, newest), entry(run, run.last)
  if last_moment == moment then
    put(run, run.last, moment, held, amount)
  else
    put(run, run.last + 1, moment, 0, amount)
  end
  put(index, number, moment, sum, amount)
end

--- Changes a page's sum in the index, and sets the index entry's time to that of the page's newest entry.
---@param number number
---@param change number
local function reindex(number, change)
  local run, moment, sum = page(number), entry(log.index, number)
  put(log.index, number, run.last >= run.first and entry(run, run.last) or moment, sum, change)
end

local function apply_pending()
  if log.pending > 0 then
    append(log.pending)
  elseif log.pending < 0 then
    local from_page = drop_newest(log.index, -log.pending)
    if from_page > 0 then
      drop_newest(page(log.index.last), from_page)
      reindex(log.index.last, 0)
    end
  end
  log.pending = 0
end

--- Adds `change`, which may be negative, to the entry at a charge position. Returns false if that entry is gone.
---@param charge_position number
---@param change number
---@return boolean
local function correct(charge_position, change)
  apply_pending()
  local moment = charge_position - log.period
  local number = locate(log.index, moment)
  if number > log.index.last then
    return false
  end
  local run = page(number)
  local place = locate(run, moment)
  local its_moment, held = entry(run, min(place, run.last))
  if its_moment ~= moment or held == 0 then
    return false
  end
  change = max(change, -held)
  put(run, place, moment, held, change)
  drop_newest(run, 0)
  reindex(number, change)
  drop_newest(log.index, 0)
  log.used = log.used + change
  return true
end

---@param params Params
---@param key string
---@return number? used, number? room, boolean? changed
function sliding_log.open(_, params, key)
  local trimmed = false
  log = logs[key]
  if not log then
    local stored = redis.pcall('HGET', key, 'index') or pack(HEADER, 0, 0, 0)
    if type(stored) ~= 'string' or #stored < HEADER_SIZE or (#stored - HEADER_SIZE) % ENTRY_SIZE > 0 then
      return nil
    end
    local used, first, stale = unpack_from(HEADER, stored)
    if used > EXACT or first * ENTRY_SIZE > EXACT then
      return nil
    end
    local index = read_run(stored, HEADER_SIZE, first)
    log = { key = key, period = params.period, used = used, index = index, stale = stale, pages = {}, pending = 0 }
    trimmed = trim()
    if log.used < 0 then
      return nil
    end
    logs[key] = log
  end
  return log.used, params.capacity - log.used, trimmed
end

---@param amount number
---@param params Params
function sliding_log.charge(amount, params)
  if log.pending < 0 then
    apply_pending()
  end
  if params.charge_position == 0 or not correct(params.charge_position, amount) then
    log.used, log.pending = log.used + amount, log.pending + amount
  end
end

---@param amount number
---@param params Params
function sliding_log.refund(amount, params)
  if params.charge_position ~= 0 then
    correct(params.charge_position, -amount)
  else
    amount = min(amount, log.used)
    log.used, log.pending = log.used - amount, log.pending - amount
  end
end

--- Returns the time at which no more than `level` units will be in use.
---@param level number
---@return number
function sliding_log.falls_to(level)
  if log.used <= level then
    return now
  elseif log.pending < 0 then
    apply_pending()
  end
  local index, excess = log.index, log.used - level
  local moment = level >= log.pending and level > 0 and reach(index, excess)
  if not moment then
    moment = entry(index, index.last)
    return (log.pending > 0 and now > moment and now or moment) + log.period
  end
  local run = log.pages[index.cursor]
  if not (run and run.cursor) then
    if searchable <= 0 then
      return moment + log.period
    end
    run = page(index.cursor)
    searchable = searchable - (run.last - run.first + 1)
  end
  return (reach(run, excess - index.before) or moment) + log.period
end

---@return string, number, number
function sliding_log.close()
  return '', 0, 0
end

--- Writes the log. No command may use the key once it could be empty: concurrency.lua explains why.
---@param key string
function sliding_log.save(key)
  log = logs[key]
  apply_pending()
  local index = log.index
  if index.last < index.first then
    call('UNLINK', key)
    return
  end
  -- Expired pages are deleted a few at a time, so that one call never blocks Redis for long.
  local stale = min(index.first, log.stale + DELETIONS_PER_SAVE)
  for number = log.stale, stale - 1 do
    call('HDEL', key, number)
  end
  ---@type (string|number)[]
  local fields = { 'index', text_of(index, pack(HEADER, log.used, index.first, stale)) }
  for number, run in pairs(log.pages) do
    if number <= index.last and run.is_edited then
      fields[#fields + 1] = number
      fields[#fields + 1] = text_of(run)
    end
  end
  call('HSET', key, unpack(fields))
  call('EXPIREAT', key, expiry(entry(index, index.last) + log.period))
end

return sliding_log
