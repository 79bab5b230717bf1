-- Decides a batch of calls in order: the twin of algorithm/decision.rs.
--
-- Redis makes every function of a script anew on each call. So this is the first of several pieces, of
-- which store/redis/variant.rs joins only those that a batch needs. batch/ describes what goes in
-- and what comes out.

local ADMITTED, DENIED, UNREADABLE = '\1\0', '\0\0', '\255\255'

local keys, steps, position = KEYS, ARGV[2], 1
--- What each key held. Each is read once and, if changed, written once.
---@type (string|false)[]
local found
---@type string[]
local verdicts = {}
