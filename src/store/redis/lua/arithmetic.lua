-- Exact integer arithmetic on doubles, and what the other files share.

---@class Params  What a check asks of a meter: see algorithm/params.rs.
---@field kind_number integer
---@field kind? Kind
---@field action integer
---@field even_over boolean  Whether it is charged even if it does not fit.
---@field shadow boolean
---@field period number
---@field rate number
---@field capacity number
---@field slack number
---@field need number
---@field cost number
---@field ceiling number
---@field charge_position number
---@field boundary number
---@field next_boundary number
--- These two are set by pools.lua: what a tenant pays, and whether it or its pool does not fit.
---@field price? number
---@field is_not_due? boolean

--- One algorithm. It holds one budget at a time, in locals: a table for each would double the cost.
---@class Kind
---@field blank string  The stored form of an untouched budget; empty if the state stays in Redis.
--- Takes a budget in hand. Gives what is used (nil if unreadable), the room, and whether it changed.
---@field open fun(stored: string, params: Params, key: string, judging: boolean): number?, number?, boolean?
---@field charge fun(amount: number, params: Params)
---@field refund fun(amount: number, params: Params)
--- Gives the stored form, when it may be forgotten, and the same moment for the form it had.
---@field close fun(): string, number, number
--- These two are for state that stays in Redis.
---@field falls_to? fun(level: number): number
---@field save? fun(key: string)
--- Only for permits.
---@field count_expired? fun(since: number, linger: number): integer

local call, pack, unpack_from = redis.call, struct.pack, struct.unpack
local floor, max, min = math.floor, math.max, math.min

local EXACT = 2 ^ 52
local MAX_WAIT = 100 * 365 * 86400 * 1e6

--- Quotient and remainder of (a * b + extra) / divisor. Exact while the quotient is under 2^52;
--- beyond that it is only ever compared with something far smaller.
---@param a number
---@param b number
---@param extra number
---@param divisor number
---@return number, number
local function divide(a, b, extra, divisor)
  local dividend = a * b + extra
  if dividend < EXACT then
    local remainder = dividend % divisor
    return (dividend - remainder) / divisor, remainder
  end
  local estimate = floor(dividend / divisor)
  if estimate >= EXACT then
    return estimate, 0
  end
  --- The rounded product, and what rounding took from it (Dekker's method).
  ---@param x number
  ---@param y number
  ---@return number, number
  local function product(x, y)
    local x_scaled, y_scaled = x * 134217729, y * 134217729
    local x_high, y_high = x_scaled - (x_scaled - x), y_scaled - (y_scaled - y)
    local x_low, y_low = x - x_high, y - y_high
    local rounded = x * y
    return rounded, x_high * y_high - rounded + x_high * y_low + x_low * y_high + x_low * y_low
  end
  local high, low = product(a, b)
  local taken_high, taken_low = product(estimate, divisor)
  local left = (high - taken_high) + (low - taken_low) + extra
  local remainder = left % divisor
  return estimate + (left - remainder) / divisor, remainder
end

---@type table<number, string>
local stamps = {}

--- The whole second after a moment, as text: formatting a number costs more than looking it up.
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
