-- Writes `state`, which expires at `expires`, as shared/write.lua does. The old state was to expire at `was_to_expire`.

if expires <= was_to_expire then
  call('SETRANGE', keys[key], '0', state)
else
  local latest = expires + 1001000
  local second = (latest - latest % 1e6) / 1e6
  if second ~= expiry_second then
    expiry_second, expiry_text = second, string.format('%d', second)
  end
  call('SET', keys[key], state, 'EXAT', expiry_text)
end
