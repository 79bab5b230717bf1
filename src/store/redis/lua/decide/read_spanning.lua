-- Reads keys of several slots of one Cluster node, of which only the first can be declared.
--
-- The node refuses a key whose slot it has lost, or is moving. Every key is read here, so a refusal
-- comes before any write, and the calls can be sent again slot by slot.

found = call('MGET', keys[1])
do
  local try = redis.pcall
  for argument = FIRST_UNDECLARED_KEY, #ARGV - 1 do
    local budget, key = #keys + 1, ARGV[argument]
    local stored = try('MGET', key)[1]
    if stored == nil then
      return REFUSED
    end
    keys[budget], found[budget] = key, stored
  end
end
