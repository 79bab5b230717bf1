-- A run is a list of (time, amount) entries, oldest first. A sliding log's pages and its index are runs.
--
-- Making a Lua string takes time in proportion to its length. So a long run's text is left as it was read, its changes
-- are kept in a table, and the two are merged once, when the log is saved.

---@class Run  Entries are numbered. In the index, an entry has the number of its page.
---@field text string
---@field base number  Entry `n` starts `n * ENTRY_SIZE - base` bytes into `text`.
---@field first number
---@field last number
---@field is_edited boolean
---@field changes? table<number, string>  Packed entries that replace those of `text`, or follow them.
---@field cursor? number  Where the latest search ended.
---@field before number  The sum of the entries before the cursor.

-- Up to this many bytes, editing a text costs less than noting the change.
local SHORT_TEXT = MIN_PAGE * ENTRY_SIZE

---@param text string
---@param skipped integer  The bytes before the first entry.
---@param first number
---@return Run
local function read_run(text, skipped, first)
  local base, last = first * ENTRY_SIZE - skipped, first + (#text - skipped) / ENTRY_SIZE - 1
  return { text = text, base = base, first = first, last = last, is_edited = false, before = 0 }
end

--- Returns an entry's time and amount, or zeros if the number is before the run's first entry.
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
---@param held number  The entry's amount before the change.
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

--- Drops the entries up to and including the time `cutoff`, and returns their sum.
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

--- Takes `amount` from the newest entries, and drops those that become empty. Returns how much it took from the last
--- entry that remains.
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

--- Returns the time of the entry at which the running sum reaches `amount`. The search starts where the previous one
--- ended, since the checks of one call ask for amounts in order.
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

--- Returns the number of the first entry at or after a time, or one past the last entry if there is none.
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

--- Returns the text of the entries from number `from` up to, but not including, `to`.
---@param run Run
---@param from number
---@param to number
---@return string
local function slice(run, from, to)
  local text, start, stop = run.text, from * ENTRY_SIZE - run.base, to * ENTRY_SIZE - run.base
  return start == 0 and stop == #text and text or text:sub(start + 1, stop)
end

--- Returns the run's stored form. Only the index has a header, and only the index keeps entries whose amount is zero.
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
