-- Every charge of the trailing period, in a hash of pages.
--
-- A page is a run of (moment, amount) entries, oldest first. The field `index` holds a header and
-- a run of the same form with one entry per page: its newest moment and its sum. So expiring or
-- searching a long log reads the index and one page, never every entry.

---@class SlidingLog: Meter
---@field key string
---@field index string
---@field first number  The number of the oldest page in use.
---@field stale number  The number of the oldest page not yet deleted.
---@field pages table<number, string>  Pages read so far.
---@field edited table<number, boolean>
---@field pending number  Charged in this batch, and not yet on a page.

local sliding_log = { blank = '', room = whole_room }

local ENTRY, ENTRY_SIZE, PAGE_SIZE = '<I7I7', 14, 128 * 14
local HEADER, HEADER_SIZE = '<I7I7I7', 21
local DELETIONS_PER_SAVE = 32

--- A missing page reads as empty: its sum in the index still counts, and expires with it.
---@param log SlidingLog
---@param number number
---@return string
local function page(log, number)
  local run = log.pages[number]
  if not run then
    run = call('HGET', log.key, number) or ''
    run = #run % ENTRY_SIZE == 0 and run or ''
    log.pages[number] = run
  end
  return run
end

---@param log SlidingLog
---@param number number
---@param run string
local function edit(log, number, run)
  log.pages[number], log.edited[number] = run, true
end

---@param log SlidingLog
---@return number
local function last_page(log)
  return log.first + #log.index / ENTRY_SIZE - 1
end

---@param run string
---@return number moment, number amount
local function newest(run)
  if run == '' then
    return 0, 0
  end
  local moment, amount = unpack_from(ENTRY, run, #run - ENTRY_SIZE + 1)
  return moment, amount
end

---@param run string
---@param moment number
---@param amount number
---@return string
local function replace_newest(run, moment, amount)
  return run:sub(1, -ENTRY_SIZE - 1) .. pack(ENTRY, moment, amount)
end

--- The run without its entries up to a moment, and their sum.
---@param run string
---@param cutoff number
---@return string, number
local function drop_oldest(run, cutoff)
  local dropped = 0
  for position = 1, #run, ENTRY_SIZE do
    local moment, amount = unpack_from(ENTRY, run, position)
    if moment > cutoff then
      return position == 1 and run or run:sub(position), dropped
    end
    dropped = dropped + amount
  end
  return '', dropped
end

--- The run without the newest entries that `amount` covers whole, and what is left of `amount`.
---@param run string
---@param amount number
---@return string, number
local function drop_newest(run, amount)
  for position = #run - ENTRY_SIZE + 1, 1, -ENTRY_SIZE do
    local _, held = unpack_from(ENTRY, run, position)
    if held > amount then
      return run:sub(1, position + ENTRY_SIZE - 1), amount
    end
    amount = amount - held
  end
  return '', amount
end

--- The entry at which a run's sum reaches `amount`, and how much of `amount` falls to it.
---@param run string
---@param amount number
---@return number? moment, number offset, number amount
local function reach(run, amount)
  for position = 1, #run, ENTRY_SIZE do
    local moment, held = unpack_from(ENTRY, run, position)
    if held >= amount then
      return moment, (position - 1) / ENTRY_SIZE, amount
    end
    amount = amount - held
  end
  return nil, 0, amount
end

---@param log SlidingLog
local function trim(log)
  local cutoff = now - log.period
  local index, dropped = drop_oldest(log.index, cutoff)
  log.first = log.first + (#log.index - #index) / ENTRY_SIZE
  if index ~= '' then
    local run, dropped_from_page = drop_oldest(page(log, log.first), cutoff)
    if dropped_from_page > 0 then
      local moment, sum = unpack_from(ENTRY, index)
      index = pack(ENTRY, moment, sum - dropped_from_page) .. index:sub(ENTRY_SIZE + 1)
      dropped = dropped + dropped_from_page
      edit(log, log.first, run)
    end
  end
  log.index, log.used, log.changed = index, log.used - dropped, dropped > 0
end

---@param log SlidingLog
local function append_pending(log)
  local amount, last = log.pending, last_page(log)
  if amount == 0 then
    return
  end
  local moment, sum = newest(log.index)
  local run = log.index == '' and '' or page(log, last)
  if moment >= now then
    local _, held = newest(run)
    edit(log, last, replace_newest(run, moment, held + amount))
    log.index = replace_newest(log.index, moment, sum + amount)
  elseif log.index ~= '' and #run < PAGE_SIZE then
    edit(log, last, run .. pack(ENTRY, now, amount))
    log.index = replace_newest(log.index, now, sum + amount)
  else
    edit(log, last + 1, pack(ENTRY, now, amount))
    log.index = log.index .. pack(ENTRY, now, amount)
  end
  log.pending = 0
end

---@param key string
---@param period number
---@return SlidingLog?
function sliding_log.open(key, _, period)
  local stored = redis.pcall('HGET', key, 'index') or pack(HEADER, 0, 0, 0)
  if type(stored) ~= 'string' or #stored < HEADER_SIZE or (#stored - HEADER_SIZE) % ENTRY_SIZE > 0 then
    return nil
  end
  local used, first, stale = unpack_from(HEADER, stored)
  ---@type SlidingLog
  local log = {
    kind = sliding_log, period = period, used = used, changed = false, key = key,
    index = stored:sub(HEADER_SIZE + 1), first = first, stale = stale,
    pages = {}, edited = {}, pending = 0,
  }
  trim(log)
  if log.used < 0 or log.used > EXACT or first > EXACT then
    return nil
  end
  return log
end

---@param log SlidingLog
---@param amount number
function sliding_log.charge(log, amount)
  log.used, log.pending = log.used + amount, log.pending + amount
end

---@param log SlidingLog
---@param amount number
function sliding_log.refund(log, amount)
  append_pending(log)
  log.used = max(log.used - amount, 0)
  log.index, amount = drop_newest(log.index, amount)
  if amount > 0 and log.index ~= '' then
    local last = last_page(log)
    local run, from_entry = drop_newest(page(log, last), amount)
    local page_moment, sum = newest(log.index)
    local moment, held = newest(run)
    if run ~= '' then
      edit(log, last, replace_newest(run, moment, held - from_entry))
    end
    log.index = replace_newest(log.index, run ~= '' and moment or page_moment, sum - amount)
  end
end

--- When no more than `level` will be in use.
---@param log SlidingLog
---@param level number
---@return number
function sliding_log.falls_to(log, level)
  if log.used <= level then
    return now
  end
  if level >= log.pending and level > 0 then
    local page_moment, offset, amount = reach(log.index, log.used - level)
    if page_moment then
      return (reach(page(log, log.first + offset), amount) or page_moment) + log.period
    end
  end
  local moment = newest(log.index)
  return (log.pending > 0 and now > moment and now or moment) + log.period
end

---@param log SlidingLog
---@param key string
function sliding_log.save(log, key)
  append_pending(log)
  if log.index == '' then
    call('UNLINK', key)
    return
  end
  -- Expired pages go a few at a time, so that one call never holds Redis for long.
  local stale = min(log.first, log.stale + DELETIONS_PER_SAVE)
  for number = log.stale, stale - 1 do
    call('HDEL', key, number)
  end
  local fields = { 'index', pack(HEADER, log.used, log.first, stale) .. log.index }
  for number in pairs(log.edited) do
    fields[#fields + 1] = number
    fields[#fields + 1] = log.pages[number]
  end
  call('HSET', key, unpack(fields))
  call('EXPIREAT', key, expiry(newest(log.index) + log.period))
end
