---@type table<number, string>
local stamps = {}

--- Returns a whole second just after a time, as text for `EXAT`. Caching it is cheaper than formatting it again.
---@param moment number
---@return string
local function expiry(moment)
  moment = moment + 1001000
  local second = (moment - moment % 1e6) / 1e6
  local stamp = stamps[second]
  if not stamp then
    stamp = string.format('%d', second)
    stamps[second] = stamp
  end
  return stamp
end
