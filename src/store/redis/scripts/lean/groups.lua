-- The main loop of a lean script, over the groups of similar steps that batch/lean.rs describes. For each check of a
-- group it calls `decide_checks`, which decides that check in all the group's steps.

local PARAMS_SIZE = 2 + 7 * 8

local first_key, first_step = 1, 1
while position <= #steps do
  local width, count
  width, count, calls, position = unpack_from('<HHH', steps, position)
  all_admitted = calls == 1 and ADMITTED or pack('<H', calls)
  -- A call is all or nothing, so the negative turns test its later checks before any check is charged.
  for turn = 1 - width, width - 1 do
    local check = turn < 0 and -turn or turn
    local period, capacity, first_own, second_own
    charges_if_over, charges_if_denied, need, cost, ceiling, period, capacity, first_own, second_own =
      unpack_from('<BBddddddd', steps, position + check * PARAMS_SIZE)
    is_charging = turn >= 0
    decide_checks(first_step, first_step + count - 1, first_key + check, width, period, capacity, first_own, second_own)
  end
  first_key, first_step, position = first_key + width * count, first_step + count, position + width * PARAMS_SIZE
end

return pack('<d', now) .. table.concat(found) .. table.concat(verdicts)
