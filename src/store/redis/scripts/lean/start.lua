-- The start of a lean script. Redis creates each function of a script again on each run, which is much of a small
-- batch's cost. So these scripts include their shared parts in place of calling them.

--include ../shared/start.lua

local PARAMS_SIZE = 2 + 7 * 8

--- The first key and the first step of the next group of similar steps: see batch/lean.rs.
local next_key, next_step = 1, 1
--- The latest expiry time that was written, in whole seconds, and the same as text.
local expiry_second, expiry_text = 0, ''
