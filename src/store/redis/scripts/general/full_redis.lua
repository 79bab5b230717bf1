-- Handles a Redis that is out of memory. It refuses a script's first write if that could take memory, but allows any
-- later write. So after a write that takes no memory, the existing budgets can still be charged. A missing key is given
-- the value '?', which no meter can read, so that no new budget is created.

local tried = redis.pcall('SETRANGE', keys[1], 0, '')
if type(tried) == 'table' and string.find(tried.err, 'OOM') then
  redis.pcall('GETEX', keys[1])
  for budget, key in ipairs(keys) do
    if not found[budget] and call('EXISTS', key) == 0 then
      found[budget] = '?'
    end
  end
end
