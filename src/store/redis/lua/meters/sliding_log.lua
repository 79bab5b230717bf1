-- Every charge of the trailing period, in a hash of pages.
--
-- A page is a run of (moment, amount) entries, oldest first. The field `index` holds a header and
-- a run of the same form with one entry per page: its newest moment and its sum. So expiring or
-- searching a long log reads the index and one page, never every entry.

---@class SlidingLog
---@field period number
---@field used number
---@field key string
---@field index string
---@field first number  The number of the oldest page in use.
---@field stale number  The number of the oldest page not yet deleted.
---@field pages table<number, string>  Pages read so far.
---@field edited table<number, boolean>
---@field pending number  Charged in this batch, and not yet on a page.

local sliding_log = { blank = '' }
---@type table<string, SlidingLog>
local logs = {}
---@type SlidingLog
local log

local ENTRY, ENTRY_SIZE, PAGE_SIZE = '<I7I7', 14, 128 * 14
local HEADER, HEADER_SIZE = '<I7I7I7', 21
local DELETIONS_PER_SAVE = 32

--- A missing page reads as empty: its sum in the index still counts, and expires with it.
---@param number number
---@return string
local function page(number)
  local run = log.pages[number]
  if not run then
    run = call('HGET', log.key, number) or ''
    run = #run % ENTRY_SIZE == 0 and run or ''
    log.pages[number] = run
  end
  return run
end

---@param number number
---@param run string
local function edit(number, run)
  log.pages[number], log.edited[number] = run, true
end

---@return number
local function last_page()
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

--- The position of the first entry at or after a moment; past the end if there is none.
---@param run string
---@param moment number
---@return integer
local function locate(run, moment)
  local low, high = 0, #run / ENTRY_SIZE
  while low < high do
    local middle = floor((low + high) / 2)
    if unpack_from(ENTRY, run, middle * ENTRY_SIZE + 1) < moment then
      low = middle + 1
    else
      high = middle
    end
  end
  return low * ENTRY_SIZE + 1
end

---@param run string
---@param position integer
---@param entry string
---@return string
local function splice(run, position, entry)
  return run:sub(1, position - 1) .. entry .. run:sub(position + ENTRY_SIZE)
end

---@return boolean dropped_any
local function trim()
  local cutoff = now - log.period
  local index, dropped = drop_oldest(log.index, cutoff)
  log.first = log.first + (#log.index - #index) / ENTRY_SIZE
  if index ~= '' then
    local run, dropped_from_page = drop_oldest(page(log.first), cutoff)
    if dropped_from_page > 0 then
      local moment, sum = unpack_from(ENTRY, index)
      index = pack(ENTRY, moment, sum - dropped_from_page) .. index:sub(ENTRY_SIZE + 1)
      dropped = dropped + dropped_from_page
      edit(log.first, run)
    end
  end
  log.index, log.used = index, log.used - dropped
  return dropped > 0
end

local function append_pending()
  local amount, last = log.pending, last_page()
  if amount == 0 then
    return
  end
  local moment, sum = newest(log.index)
  local run = log.index == '' and '' or page(last)
  if moment >= now then
    local _, held = newest(run)
    edit(last, replace_newest(run, moment, held + amount))
    log.index = replace_newest(log.index, moment, sum + amount)
  elseif log.index ~= '' and #run < PAGE_SIZE then
    edit(last, run .. pack(ENTRY, now, amount))
    log.index = replace_newest(log.index, now, sum + amount)
  else
    edit(last + 1, pack(ENTRY, now, amount))
    log.index = log.index .. pack(ENTRY, now, amount)
  end
  log.pending = 0
end

--- Adds to the entry that a mark names, or takes from it. False if it is gone.
---@param mark number
---@param change number
---@return boolean
local function amend(mark, change)
  append_pending()
  local moment = mark - log.period
  local in_index = locate(log.index, moment)
  local number = log.first + (in_index - 1) / ENTRY_SIZE
  local run = in_index < #log.index and page(number) or ''
  local position = locate(run, moment)
  if position > #run or unpack_from(ENTRY, run, position) ~= moment then
    return false
  end
  local _, held = unpack_from(ENTRY, run, position)
  local page_moment, sum = unpack_from(ENTRY, log.index, in_index)
  change = max(change, -held)
  run = splice(run, position, held + change > 0 and pack(ENTRY, moment, held + change) or '')
  edit(number, run)
  local entry = pack(ENTRY, run ~= '' and newest(run) or page_moment, sum + change)
  log.index, log.used = drop_newest(splice(log.index, in_index, entry), 0), log.used + change
  return true
end

---@param terms Terms
---@param key string
---@return number? used, number? room, boolean? changed
function sliding_log.open(_, terms, key)
  local trimmed = false
  log = logs[key]
  if not log then
    local stored = redis.pcall('HGET', key, 'index') or pack(HEADER, 0, 0, 0)
    if type(stored) ~= 'string' or #stored < HEADER_SIZE or (#stored - HEADER_SIZE) % ENTRY_SIZE > 0 then
      return nil
    end
    local used, first, stale = unpack_from(HEADER, stored)
    log = {
      period = terms.period, used = used, key = key, index = stored:sub(HEADER_SIZE + 1),
      first = first, stale = stale, pages = {}, edited = {}, pending = 0,
    }
    trimmed = trim()
    if log.used < 0 or log.used > EXACT or first > EXACT then
      return nil
    end
    logs[key] = log
  end
  return log.used, terms.capacity - log.used, trimmed
end

---@param amount number
---@param terms Terms
function sliding_log.charge(amount, terms)
  if terms.mark == 0 or not amend(terms.mark, amount) then
    log.used, log.pending = log.used + amount, log.pending + amount
  end
end

---@param amount number
---@param terms Terms
function sliding_log.refund(amount, terms)
  if terms.mark ~= 0 then
    amend(terms.mark, -amount)
    return
  end
  append_pending()
  log.used = max(log.used - amount, 0)
  log.index, amount = drop_newest(log.index, amount)
  if amount > 0 and log.index ~= '' then
    local last = last_page()
    local run, from_entry = drop_newest(page(last), amount)
    local page_moment, sum = newest(log.index)
    local moment, held = newest(run)
    if run ~= '' then
      edit(last, replace_newest(run, moment, held - from_entry))
    end
    log.index = replace_newest(log.index, run ~= '' and moment or page_moment, sum - amount)
  end
end

--- When no more than `level` will be in use.
---@param level number
---@return number
function sliding_log.falls_to(level)
  if log.used <= level then
    return now
  end
  if level >= log.pending and level > 0 then
    local page_moment, offset, amount = reach(log.index, log.used - level)
    if page_moment then
      return (reach(page(log.first + offset), amount) or page_moment) + log.period
    end
  end
  local moment = newest(log.index)
  return (log.pending > 0 and now > moment and now or moment) + log.period
end

---@return string, number, number
function sliding_log.close()
  return '', 0, 0
end

---@param key string
function sliding_log.save(key)
  log = logs[key]
  append_pending()
  if log.index == '' then
    call('UNLINK', key)
    return
  end
  -- Expired pages go a few at a time, so that one call never holds Redis for long.
  local stale = min(log.first, log.stale + DELETIONS_PER_SAVE)
  for number = log.stale, stale - 1 do
    call('HDEL', key, number)
  end
  ---@type (string|number)[]
  local fields = { 'index', pack(HEADER, log.used, log.first, stale) .. log.index }
  for number in pairs(log.edited) do
    fields[#fields + 1] = number
    fields[#fields + 1] = log.pages[number]
  end
  call('HSET', key, unpack(fields))
  call('EXPIREAT', key, expiry(newest(log.index) + log.period))
end

return sliding_log
