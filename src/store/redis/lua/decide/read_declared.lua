-- Reads the keys that the script was called with. Lua's stack holds only so many arguments.

found = call('MGET', unpack(keys, 1, min(#keys, 4096)))
for budget = #found + 1, #keys do
  found[budget] = call('MGET', keys[budget])[1]
end
