-- A full Redis refuses a script's first write if that could take memory, and allows any write after it. So
-- after a write that takes no memory, the budgets that Redis already holds can be charged. A key that it
-- does not hold is marked '?', which no meter can read.

local tried = redis.pcall('SETRANGE', keys[1], 0, '')
if type(tried) == 'table' and string.find(tried.err, 'OOM') then
  redis.pcall('GETEX', keys[1])
  for budget, key in ipairs(keys) do
    if not found[budget] and call('EXISTS', key) == 0 then
      found[budget] = '?'
    end
  end
end
