-- Updates the step's verdict from its budget's `used` and `room`. It sets `amount` to what must be charged, and
-- `may_write` to whether the budget may be written on this turn.

local verdict, spare, charged_calls = verdicts[step], room - need, calls
local may_write = turn >= 0 and verdict ~= UNREADABLE
if spare < cost * (calls - 1) and verdict ~= UNREADABLE then
  local admitted = spare < 0 and 0 or math.floor(spare / cost) + 1
  verdicts[step] = pack('<H', admitted)
  charged_calls = charges_if_over == 1 and calls or admitted
elseif not verdict then
  verdicts[step] = all_admitted
elseif verdict == DENIED then
  charged_calls = charges_if_denied
end
local amount = cost * charged_calls
if used + amount > ceiling then
  amount = ceiling - used
end
