-- An Envoy filter that reads the tokens used from an OpenAI or Anthropic reply: see docs/ai-gateways.md.
-- It puts them in dynamic metadata, from which the rate-limit filter settles when the call ends.
-- If it puts nothing there, the call keeps its estimate.
--
-- Envoy passes each chunk on as soon as this script asks for the next. The script reads the reply once,
-- and keeps only the current chunk and the few fields that it needs.

-- Reading text that arrives in pieces ---------------------------------------------------------------

-- No name or value that this script needs is longer.
local LONGEST_WORD = 64

---@class Cursor
---@field next_piece fun(): string? Gives nil at the end, however often it is called.
---@field piece string
---@field at integer
local Cursor = {}
Cursor.__index = Cursor

---@param next_piece fun(): string?
---@return Cursor
function Cursor.new(next_piece)
  return setmetatable({ next_piece = next_piece, piece = "", at = 1 }, Cursor)
end

-- Gives the next byte without taking it, or nil at the end. It waits for another piece if it must.
---@return string?
function Cursor:peek()
  while self.at > #self.piece do
    local piece = self.next_piece()
    if not piece then return nil end
    self.piece, self.at = piece, 1
  end
  return self.piece:sub(self.at, self.at)
end

-- Takes the next byte if it is this one.
---@param byte string?
---@return boolean
function Cursor:accept(byte)
  if not byte or self:peek() ~= byte then return false end
  self.at = self.at + 1
  return true
end

-- Takes the bytes before the first one that matches `stop`, but only from one piece.
---@param stop string A Lua character class.
---@return string
function Cursor:take_some(stop)
  if not self:peek() then return "" end
  local from = self.at
  self.at = self.piece:find(stop, from) or #self.piece + 1
  return self.piece:sub(from, self.at - 1)
end

-- Takes all the bytes before the first one that matches `stop`, and gives the start of them.
---@param stop string A Lua character class.
---@return string
function Cursor:take_until(stop)
  local word = ""
  repeat
    local more = self:take_some(stop)
    if #word < LONGEST_WORD then word = word .. more:sub(1, LONGEST_WORD) end
  until more == "" or self.at <= #self.piece
  return word
end

function Cursor:skip_rest()
  while self:peek() do
    self.at = #self.piece + 1
  end
end

-- JSON -----------------------------------------------------------------------------------------------

-- Takes white space, and then this byte if it comes next.
---@param json Cursor
---@param byte string
local function accept_token(json, byte)
  json:take_until("%S")
  return json:accept(byte)
end

-- Reads a string whose opening quote has been taken. Gives nil if it is cut off. No name or value that
-- this script needs has an escape, so a string with one is given only up to its first backslash.
---@param json Cursor
---@return string?
local function read_string(json)
  local text = json:take_until('["\\]')
  if json:peek() == "\\" then text = text .. "\\" end
  while json:accept("\\") do
    json:accept(json:peek())
    json:take_until('["\\]')
  end
  return json:accept('"') and text or nil
end

-- Skips an object or array whose opening bracket has been taken. Gives false if it is cut off.
---@param json Cursor
local function skip_nested(json)
  local depth = 1
  while depth > 0 do
    json:take_until('["{}%[%]]')
    if json:accept('"') then
      read_string(json)
    elseif json:accept("{") or json:accept("[") then
      depth = depth + 1
    elseif json:accept("}") or json:accept("]") then
      depth = depth - 1
    else
      return false
    end
  end
  return true
end

-- In a shape, stands for all the names that it does not list. Empty strings do not count there.
local OTHERS = {}

-- Reads one value, and keeps only the parts of it that `shape` names. A shape is `true` for a string
-- or number, a table of shapes for an object, or a list of one shape for an array's last item.
-- An object or array in place of a string or number is given as `true`.
---@param json Cursor
---@param shape table|true|nil
---@return boolean is_whole
---@return any value
local function read_value(json, shape)
  local is_object = accept_token(json, "{")
  if not is_object and not json:accept("[") then
    local value, is_whole
    if json:accept('"') then
      value = read_string(json)
      is_whole = value ~= nil
    else
      local word = json:take_until("[^%w.+-]")
      value, is_whole = tonumber(word), word ~= ""
    end
    return is_whole, shape == true and value or nil
  end
  if type(shape) ~= "table" then return skip_nested(json), shape end

  local kept, closing = {}, is_object and "}" or "]"
  if accept_token(json, closing) then return true, kept end
  repeat
    local key = 1 ---@type string|integer|table
    if is_object then
      local name = accept_token(json, '"') and read_string(json)
      if not name or not accept_token(json, ":") then return false, nil end
      key = shape[name] and name or OTHERS
    end
    local is_whole, value = read_value(json, shape[key])
    if not is_whole then return false, nil end
    if value and (value ~= "" or key ~= OTHERS) then kept[key] = value end
  until not accept_token(json, ",")
  return json:accept(closing), kept
end

-- Server-sent events ---------------------------------------------------------------------------------

local BYTE_ORDER_MARK = "\239\187\191"

---@param stream Cursor
local function skip_line(stream)
  stream:take_until("[\r\n]")
  stream:accept("\r")
  stream:accept("\n")
end

-- Gives a cursor over the `data` of the stream's next event, which ends at a blank line.
---@param stream Cursor
---@return Cursor
local function next_event_data(stream)
  local is_in_data, has_ended = false, false
  return Cursor.new(function()
    while not has_ended do
      if is_in_data then
        local piece = stream:take_some("[\r\n]")
        if piece ~= "" then return piece end
        skip_line(stream)
        is_in_data = false
        return "\n"
      end
      local field = stream:take_until("[:\r\n]")
      local has_value = stream:accept(":")
      is_in_data = has_value and (field == "data" or field == BYTE_ORDER_MARK .. "data")
      has_ended = field == "" and not has_value
      if not is_in_data then skip_line(stream) end
    end
    return nil
  end)
end

-- What OpenAI and Anthropic send ---------------------------------------------------------------------

local USAGE = {
  prompt_tokens = true,
  completion_tokens = true,
  input_tokens = true,
  output_tokens = true,
  cache_creation_input_tokens = true,
  cache_read_input_tokens = true,
}

-- The parts of a JSON body or of an event that are read. Usage counts only in these three places,
-- where the model cannot write.
local MESSAGE = {
  usage = USAGE,
  message = { usage = USAGE }, -- Anthropic's message_start.
  response = { usage = USAGE }, -- The events of OpenAI's Responses API.
  type = true,
  error = true,
  choices = { { finish_reason = true, delta = { role = true, [OTHERS] = true } } },
  output = { true },
  delta = { stop_reason = true },
}

-- The types of the events that come before any output, that report a failure, and that end a reply.
local OPENING = {
  ["ping"] = true,
  ["message_start"] = true,
  ["content_block_start"] = true,
  ["response.created"] = true,
  ["response.queued"] = true,
  ["response.in_progress"] = true,
  ["response.output_item.added"] = true,
  ["response.content_part.added"] = true,
}
local FAILING = { ["error"] = true, ["response.failed"] = true }
local CLOSING = {
  ["[DONE]"] = true,
  ["message_stop"] = true,
  ["response.completed"] = true,
  ["response.incomplete"] = true,
  ["response.failed"] = true,
}

local FREE = { input_tokens = 0, output_tokens = 0 }
local UNKNOWN = {}

-- Whether the model had finished when this event was sent. Some servers give a running count before that.
local function is_final(event)
  if event.choices then return not event.choices[1] or event.choices[1].finish_reason ~= nil end
  if event.delta then return event.delta.stop_reason ~= nil end
  return CLOSING[event.type] or (event.usage and not event.type)
end

-- Copies a message's counts into `counts`, and says whether it had any. Each is a total so far.
---@param counts table<string, number>
local function update_counts(counts, message)
  local usage = message.usage or (message.message or message.response or {}).usage or {}
  -- The output count in message_start is only that of the first token or so.
  if message.type == "message_start" then usage.output_tokens = nil end
  for name, count in pairs(usage) do
    if type(count) == "number" and count >= 0 and count % 1 == 0 then counts[name] = count end
  end
  return next(usage) ~= nil
end

-- OpenAI's input count includes cached tokens, and Anthropic's leaves them out.
---@param counts table<string, number?>
local function to_amounts(counts)
  local cached = (counts.cache_creation_input_tokens or 0) + (counts.cache_read_input_tokens or 0)
  return {
    input_tokens = counts.prompt_tokens or (counts.input_tokens and counts.input_tokens + cached),
    output_tokens = counts.completion_tokens or counts.output_tokens,
  }
end

local function is_failure(message)
  return message.error ~= nil or FAILING[message.type]
end

local function holds_output(message)
  if message.choices then
    local choice = message.choices[1]
    return choice ~= nil and (not choice.delta or choice.delta[OTHERS] ~= nil)
  end
  return (message.output or {})[1] ~= nil or not (OPENING[message.type] or is_failure(message))
end

-- Gives an empty table for anything but a whole JSON object.
---@param json Cursor
---@return table
local function read_message(json)
  local is_whole, message = read_value(json, MESSAGE)
  return is_whole and message or {}
end

---@param body Cursor
---@param report fun(amounts: table)
local function read_json_reply(body, report)
  local message, counts = read_message(body), {}
  update_counts(counts, message)
  report(is_failure(message) and not holds_output(message) and FREE or to_amounts(counts))
end

-- Reports as it goes, because the script is not told when either side hangs up.
---@param stream Cursor
---@param report fun(amounts: table)
local function read_streamed_reply(stream, report)
  local counts, has_output = {}, false
  while stream:peek() do
    local data = next_event_data(stream)
    data:take_until("%S")
    if data:peek() then
      local event = data:peek() == "[" and { type = data:take_until("%]") .. "]" } or read_message(data)
      local has_counts = update_counts(counts, event)
      has_output = has_output or holds_output(event)
      -- A failure is free only before any output, or a client could provoke one after getting its answer.
      if is_failure(event) and not has_output then return report(FREE) end
      if has_counts or CLOSING[event.type] then report(is_final(event) and to_amounts(counts) or UNKNOWN) end
    end
    data:skip_rest()
  end
end

-- Envoy ----------------------------------------------------------------------------------------------

-- A reply of another type may be nothing but the model's own text.
local READERS = { ["application/json"] = read_json_reply, ["text/event-stream"] = read_streamed_reply }

function envoy_on_response(handle)
  local verdict = handle:streamInfo():dynamicMetadata():get("envoy.filters.http.ratelimit")
  if not (verdict and verdict.reservation) then return end
  local function report(amounts)
    handle:streamInfo():dynamicMetadata():set("llm", "usage", amounts)
  end

  -- Envoy's own replies come through here too, such as its 503 for a refused connection.
  local headers = handle:headers()
  if not headers:get(":status"):find("^2") then return report(FREE) end

  local read_reply = READERS[(headers:get("content-type") or ""):lower():match("^[^;%s]*")]
  if not read_reply or (headers:get("content-encoding") or "identity"):lower() ~= "identity" then return end
  local next_chunk = handle:bodyChunks()
  read_reply(Cursor.new(function()
    local chunk = next_chunk()
    return chunk and chunk:getBytes(0, chunk:length())
  end), report)
end
