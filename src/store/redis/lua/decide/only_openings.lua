-- Goes through a batch of sweeps, of which some write records.

while position <= #steps do
  local step, first, width, count
  step, first, width, count, position = unpack_from('<HHHH', steps, position)
  if step == OPENING then
    decide_opening(first, width, count)
  else
    decide_sweep(first, width, count)
  end
end
