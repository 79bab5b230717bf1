-- Exact division of products that are too large for a double.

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
  local estimate = math.floor(dividend / divisor)
  if estimate >= EXACT then
    return estimate, 0
  end
  --- Returns the rounded product and its rounding error (Dekker's method).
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
