-- A full Redis refuses a script's first write if that could take memory, and none after it. So after
-- a write that takes none, the budgets that it holds can be charged. The others read as unreadable.

do
  local tried = redis.pcall('SETRANGE', keys[1], 0, '')
  if type(tried) == 'table' and string.find(tried.err, 'OOM') then
    redis.pcall('GETEX', keys[1])
    for budget, key in ipairs(keys) do
      if not found[budget] and call('EXISTS', key) == 0 then
        found[budget] = '?'
      end
    end
  end
end
