-- Goes through a batch that has no other kind of step.

while position <= #steps do
  local _, first, width, count
  _, first, width, count, position = unpack_from('<HHHH', steps, position)
  decide_sweep(first, width, count)
end
