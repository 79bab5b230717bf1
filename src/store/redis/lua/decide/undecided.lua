-- The reply must have a state for every key, also for one that only calls which were passed over name.

if #undecided > 0 then
  for _, start in ipairs(undecided) do
    for i = 1, unpack_from('<H', steps, start + 6) do
      local budget, number = unpack_from('<HH', steps, start + 8 + (i - 1) * CHECK_SIZE)
      open(budget, all_params[number], false)
    end
  end
  for key = budget_keys + 1, keys_before_levels do
    read_block(key)
  end
  for key = keys_before_levels + 1, keys_before_records do
    found[key] = ''
  end
end
