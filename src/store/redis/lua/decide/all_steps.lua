-- Goes through a batch of any steps.

while position <= #steps do
  local step, first, second, count
  step, first, second, count, position = unpack_from('<HHHH', steps, position)
  if step == SWEEP then
    decide_sweep(first, second, count)
  elseif step == RUN then
    verdicts[#verdicts + 1] = decide_run(first, all_params[second], count)
  elseif step == PLAIN and admit_plain(count) then
    verdicts[#verdicts + 1], position = ADMITTED, position + count * CHECK_SIZE
  elseif step == SHARED then
    decide_shared(first, all_params[second], count)
  elseif step == OPENING then
    decide_opening(first, second, count)
  elseif step == RECORDED then
    verdicts[#verdicts + 1] = decide_recorded(first, second + 65536 * count)
  else
    verdicts[#verdicts + 1] = decide_any(step, first, second, count)
  end
end
