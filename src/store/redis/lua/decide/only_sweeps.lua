-- Goes through a batch that has no other kind of step.

while position <= #steps do
  local _, first, number, count, after = unpack_from('<HHHH', steps, position)
  decide_sweep(first, all_terms[number], count)
  position = after
end
