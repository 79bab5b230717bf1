-- Opens the reservations of the calls that were admitted: see store/redis/riders.rs.

do
  local packed, opened_at, SAMPLE = ARGV[4], pack('<I7', now), 4

  --- Those that nobody settles must go as fast as they come, so it goes on while it finds any.
  ---@param hash string
  ---@param most integer
  local function drop_ended(hash, most)
    repeat
      local sample, wanted = call('HRANDFIELD', hash, -SAMPLE, 'WITHVALUES'), most
      for i = 1, #sample, 2 do
        if end_of(sample[i + 1]) <= now then
          most = most - call('HDEL', hash, sample[i])
        end
      end
    until most == wanted or most <= 0
  end

  ---@param hash string
  ---@param fields string[]
  ---@param hold number
  ---@param room integer
  ---@return boolean
  local function open_all(hash, fields, hold, room)
    if call('HLEN', hash) + #fields / 2 > room then
      return false
    end
    call('HSET', hash, unpack(fields))
    keep_for(hash, hold)
    drop_ended(hash, #fields)
    return true
  end

  local room, at = unpack_from('<I4', packed)
  while at <= #packed do
    local fields, size = {}, 0
    local hash, count, hold
    hash, count, hold, at = unpack_from('<Hc0HI7', packed, at)
    for _ = 1, count do
      local step, ahead, id, value, after = unpack_from('<HHc16Hc0', packed, at)
      local verdict = verdicts[step]
      if verdict ~= UNREADABLE and ahead < (verdict == ADMITTED and 1 or unpack_from('<H', verdict)) then
        fields[size + 1], fields[size + 2], size = id, opened_at .. value, size + 2
      end
      at = after
    end
    -- The budgets are charged by now, so an error here must not fail the script.
    local ran, is_open = false, false
    if size > 0 then
      ran, is_open = pcall(open_all, hash, fields, hold, room)
    end
    verdicts[#verdicts + 1] = ran and is_open and '\1' or '\0'
  end
end
