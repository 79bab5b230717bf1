-- Every charge of the trailing period, in a hash of pages.
--
-- A page is a run of (moment, amount) entries, oldest first. The field `index` holds a header and
-- a run of the same form with one entry per page: its newest moment and its sum. So expiring or
-- searching a long log reads the index and one page, never every entry.
--
-- Making a Lua string costs as much as it is long. So a long run's text is left as it was read, with
-- the changes noted beside it, and is put together once, in `save`.

---@class Run  Entries are numbered. In the index, an entry has the number of its page.
---@field text string
---@field base number  Entry `n` starts `n * ENTRY_SIZE - base` bytes into `text`.
---@field first number
---@field last number
---@field is_edited boolean
---@field changes? table<number, string>  Packed entries that replace those of `text`, or follow them.
---@field cursor? number  Where the latest search ended.
---@field before number  The sum of the entries before the cursor.

---@class SlidingLog
---@field key string
---@field period number
---@field used number
---@field index Run
---@field stale number  The number of the oldest page not yet deleted.
---@field pages table<number, Run>  Those read so far.
---@field pending number  Charged in this batch (refunded, if negative), and not yet on a page.

local sliding_log = { blank = '' }
---@type table<string, SlidingLog>
local logs = {}
---@type SlidingLog
local log

local ENTRY, ENTRY_SIZE = '<I7I7', 14
local HEADER, HEADER_SIZE = '<I7I7I7', 21
-- Between these, a page takes as many entries as the log has pages: both grow as its square root.
local MIN_PAGE, MAX_PAGE = 128, 2048
local DELETIONS_PER_SAVE = 32
-- Up to this many bytes, editing a text costs less than noting the change.
local SHORT_TEXT = MIN_PAGE * ENTRY_SIZE
-- Of all logs together. Once a script has searched this many entries, a retry time is that of a
-- whole page: a little late, and never early.
local searchable = 65536

---@param text string
---@param skipped integer  The bytes before the first entry.
---@param first number
---@return Run
local function read_run(text, skipped, first)
  local base, last = first * ENTRY_SIZE - skipped, first + (#text - skipped) / ENTRY_SIZE - 1
  return { text = text, base = base, first = first, last = last, is_edited = false, before = 0 }
end

--- Zeros if the number is before the run's first.
---@param run Run
---@param number number
---@return number moment, number amount
local function entry(run, number)
  local changed = run.changes and run.changes[number]
  if number < run.first then
    return 0, 0
  elseif changed then
    return unpack_from(ENTRY, changed)
  end
  return unpack_from(ENTRY, run.text, number * ENTRY_SIZE - run.base + 1)
end

--- Replaces an entry, or adds one after the last.
---@param run Run
---@param number number
---@param moment number
---@param held number  Its amount so far.
---@param change number
local function put(run, number, moment, held, change)
  local text, packed, offset = run.text, pack(ENTRY, moment, held + change), number * ENTRY_SIZE - run.base
  if run.changes or #text > SHORT_TEXT or held + change == 0 then
    run.changes = run.changes or {}
    run.changes[number] = packed
  elseif offset == #text then
    run.text = text .. packed
  else
    run.text = text:sub(1, offset) .. packed .. text:sub(offset + ENTRY_SIZE + 1)
  end
  run.is_edited = true
  if number > run.last then
    run.last = number
  elseif run.cursor and number < run.cursor then
    run.before = run.before + change
  end
end

--- Drops the entries up to a moment, and gives their sum.
---@param run Run
---@param cutoff number
---@return number
local function drop_oldest(run, cutoff)
  local dropped, text, base = 0, run.text, run.base
  for number = run.first, run.last do
    local moment, amount = unpack_from(ENTRY, text, number * ENTRY_SIZE - base + 1)
    if moment > cutoff then
      break
    end
    dropped, run.first, run.is_edited = dropped + amount, number + 1, true
  end
  return dropped
end

--- Takes `amount` from the newest entries, and drops those that are left with nothing. Gives what
--- it took from the one that is now the last.
---@param run Run
---@param amount number
---@return number
local function drop_newest(run, amount)
  run.is_edited = true
  while run.last >= run.first do
    local moment, held = entry(run, run.last)
    if held > amount then
      if amount > 0 then
        put(run, run.last, moment, held, -amount)
      end
      return amount
    elseif run.cursor == run.last then
      run.cursor = nil
    end
    amount, run.last = amount - held, run.last - 1
  end
  return 0
end

--- The moment at which a run's sum reaches `amount`. It starts where the latest search ended, since
--- the checks of one call ask for amounts in order.
---@param run Run
---@param amount number
---@return number?
local function reach(run, amount)
  local number, before = run.cursor or run.first, run.cursor and run.before or 0
  while before >= amount do
    number = number - 1
    local _, held = entry(run, number)
    before = before - held
  end
  while number <= run.last do
    local moment, held = entry(run, number)
    if before + held >= amount then
      run.cursor, run.before = number, before
      return moment
    end
    number, before = number + 1, before + held
  end
  return nil
end

--- The number of the first entry at or after a moment; past the last if there is none.
---@param run Run
---@param moment number
---@return number
local function locate(run, moment)
  local low, high = run.first, run.last + 1
  while low < high do
    local middle = floor((low + high) / 2)
    if entry(run, middle) < moment then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

--- The entries of a run's text from one number up to another.
---@param run Run
---@param from number
---@param to number
---@return string
local function slice(run, from, to)
  local text, start, stop = run.text, from * ENTRY_SIZE - run.base, to * ENTRY_SIZE - run.base
  return start == 0 and stop == #text and text or text:sub(start + 1, stop)
end

--- The run as it is stored. Only the index has a header, and keeps entries of nothing.
---@param run Run
---@param header? string
---@return string
local function text_of(run, header)
  local changes = run.changes
  if not changes then
    local entries = slice(run, run.first, run.last + 1)
    return header and header .. entries or entries
  end
  local numbers = {}
  for number in pairs(changes) do
    numbers[#numbers + 1] = number <= run.last and number or nil
  end
  table.sort(numbers)
  numbers[#numbers + 1] = run.last + 1
  local pieces, from = { header }, run.first
  for _, number in ipairs(numbers) do
    if number > from then
      pieces[#pieces + 1] = slice(run, from, number)
    end
    if number <= run.last and (header or unpack_from('<I7', changes[number], 8) > 0) then
      pieces[#pieces + 1] = changes[number]
    end
    from = number + 1
  end
  -- `table.concat` copies a long piece more than once.
  if #pieces > 4 then
    return table.concat(pieces)
  end
  return (pieces[1] or '') .. (pieces[2] or '') .. (pieces[3] or '') .. (pieces[4] or '')
end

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

--- Changes a page's sum in the index, and gives it the page's newest moment.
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

--- Adds to the entry that a mark names, or takes from it. False if it is gone.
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
  local position = locate(run, moment)
  local its_moment, held = entry(run, min(position, run.last))
  if its_moment ~= moment or held == 0 then
    return false
  end
  change = max(change, -held)
  put(run, position, moment, held, change)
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

--- When no more than `level` will be in use.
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

--- The key is never touched once it may be empty: see concurrency.lua.
---@param key string
function sliding_log.save(key)
  log = logs[key]
  apply_pending()
  local index = log.index
  if index.last < index.first then
    call('UNLINK', key)
    return
  end
  -- Expired pages go a few at a time, so that one call never holds Redis for long.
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
