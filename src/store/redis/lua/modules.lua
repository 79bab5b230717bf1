-- Makers of the meters, by number. Only those that a batch uses are run.

---@type (fun(): Kind)[]
local modules = {}
