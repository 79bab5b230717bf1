-- Reads the parameters of one check, which is then decided in all the group's steps. A call is all or nothing, so
-- each negative `turn` tests one of its later checks before any check is charged.

local check = turn < 0 and -turn or turn
local key = first_key + check
-- luacheck: push ignore 211 (each meter uses only some of these)
local charges_if_over, charges_if_denied, need, cost, ceiling, period, capacity, first_own, second_own =
  unpack_from('<BBddddddd', steps, first_params + check * PARAMS_SIZE)
-- luacheck: pop
