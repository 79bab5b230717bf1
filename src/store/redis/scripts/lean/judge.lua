-- The part of a decision that is the same for every meter.

--- The parameters of the check being decided, which groups.lua sets.
local need, cost, ceiling, charges_if_over, charges_if_denied = 0, 0, 0, 0, 0
--- How many identical calls a step has, and its verdict if all of them are admitted.
local calls, all_admitted = 1, ADMITTED
--- False while a call's later checks are being tested, before any check is charged.
local is_charging = true

--- Updates a step's verdict with one check. Returns the amount to charge, or nil if nothing may be written.
---@param step integer
---@param used number
---@param room number
---@return number?
local function judge(step, used, room)
  local verdict, spare, charged_calls = verdicts[step], room - need, calls
  if verdict == UNREADABLE then
    return nil
  elseif spare < cost * (calls - 1) then
    local admitted = spare < 0 and 0 or math.floor(spare / cost) + 1
    verdicts[step] = pack('<H', admitted)
    charged_calls = charges_if_over == 1 and calls or admitted
  elseif not verdict then
    verdicts[step] = all_admitted
  elseif verdict == DENIED then
    charged_calls = charges_if_denied
  end
  if is_charging then
    local amount = cost * charged_calls
    return used + amount <= ceiling and amount or ceiling - used
  end
end
