-- Reads the next group: `count` steps, each of `calls` identical calls with `width` checks.

local width, count, calls, first_params = unpack_from('<HHH', steps, position)
local first_key, first_step, last_step = next_key, next_step, next_step + count - 1
local all_admitted = calls == 1 and ADMITTED or pack('<H', calls)
next_key, next_step, position = first_key + width * count, last_step + 1, first_params + width * PARAMS_SIZE
