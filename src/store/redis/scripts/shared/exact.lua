--- Integers up to this, and the sums of two of them, are exact as Lua's doubles.
local EXACT = 2 ^ 52
